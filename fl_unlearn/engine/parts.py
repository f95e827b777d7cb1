"""The parts of a model's state: what never travels, what travels as a difference, and what as a new value.

Trained parameters and running statistics change. Frozen parameters and all other buffers are taken to be
constant until a client is seen to change one, as a hook that keeps a moving average does. An entry has no
difference if it starts infinite, changes its shape or is no tensor. Clients then send its new value.
"""

from collections.abc import Collection, Iterable

from torch import nn

from fl_unlearn.entries import encode, is_encoded
from fl_unlearn.errors import FlUnlearnError
from fl_unlearn.tensors import Tensors, Weights, has_same_form, is_finite, is_same


class ConstantsChanged(FlUnlearnError):
    """Local training changed entries that were not to be sent, so the engine runs it again and sends them.

    `args` are their names, and the names of those among them whose shape has changed.
    """


def running_statistics(network: nn.Module) -> set[str]:
    """The buffers of normalisation layers."""
    norms = (module for module in network.modules() if isinstance(module, nn.modules.batchnorm._NormBase))
    statistics = {id(buffer) for norm in norms for buffer in norm.buffers()}
    return {
        name for name, buffer in network.named_buffers(remove_duplicate=False) if id(buffer) in statistics
    }


def constant_names(network: nn.Module) -> set[str]:
    """The frozen parameters, and the buffers that are not running statistics."""
    entries = (
        *network.named_parameters(remove_duplicate=False),
        *network.named_buffers(remove_duplicate=False),
    )
    names = {name for name, tensor in entries if not tensor.requires_grad}
    return names and names - running_statistics(network)


def without_difference(starts: Iterable[Weights], suspects: Collection[str]) -> set[str]:
    """The entries that no update of jobs from these starts can hold. Only `suspects` may be infinite."""
    distinct = list({id(start): start for start in starts}.values())
    return {
        name
        for start in distinct
        for name, tensor in start.items()
        if is_encoded(tensor)
        or not has_same_form(tensor, distinct[0].get(name))
        or (name in suspects and not is_finite({name: tensor}))
    }


def new_values(trained: Weights, start: Weights, constants: Collection[str]) -> Tensors:
    """The entries that training has changed, although they are `constants` or can have no difference."""
    trained = trained | {name: encode(None) for name in start.keys() - trained.keys()}
    return {
        name: tensor.clone()
        for name, tensor in trained.items()
        if not has_same_form(tensor, start.get(name))
        or (name in constants and not is_same(tensor, start[name]))
    }
