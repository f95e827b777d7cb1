"""Checks for what no batched executor can reproduce: hooks, randomness and hidden state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from fl_unlearn.engine.hardware.generators import Generators
from fl_unlearn.models.state import without_traces
from fl_unlearn.objectives import Objective, cross_entropy
from fl_unlearn.objectives.ascent import Ascent, StoppingAscent

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_CALLBACKS = ("on_train_start", "on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end")
_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"_buffers"}


class Unbatchable(Exception):
    """The jobs need the loop. The message completes the sentence "Executor: loop, because …"."""


def inherits(objective: Objective, method: str, *owners: type) -> bool:
    """Whether the objective inherits `method` unchanged from `Objective`, or from one of `owners`."""
    function = getattr(getattr(objective, method), "__func__", None)
    return any(function is getattr(owner, method) for owner in (Objective, *owners))


def max_gradient_norm(objective: Objective) -> float | None:
    """The bound on the gradient's norm, for an objective that has passed `require_batchable`."""
    return None if inherits(objective, "on_before_optimizer_step") else getattr(objective, "clip", None)


def has_plain_step(objective: Objective) -> bool:
    """Whether a step is the network's output, a loss of that, and an unclipped optimiser step."""
    is_inherited = inherits(objective, "training_step") and inherits(objective, "forward")
    return is_inherited and max_gradient_norm(objective) is None


def has_plain_loss(objective: Objective) -> bool:
    """Whether the loss is cross-entropy, without weights or smoothing."""
    return inherits(objective, "loss") and objective.criterion is cross_entropy


def is_cross_entropy(objective: Objective, dimensions: int, y: Tensor) -> bool:
    """Whether the loss is the plain one, of a row of logits and a class for each sample."""
    return has_plain_loss(objective) and (dimensions, y.dim(), y.dtype) == (2, 1, torch.int64)


def require_batchable(objective: Objective) -> None:
    """Raise `Unbatchable` for what can be seen without running the objective."""
    if feature := objective.trainer_feature():
        raise Unbatchable(f"{feature} needs a Trainer")
    for callback in _CALLBACKS:
        if not inherits(objective, callback, Ascent, StoppingAscent):
            raise Unbatchable(f"the objective overrides {callback}")
    if any(getattr(objective, hooks) for hooks in _HOOKS):
        raise Unbatchable("the model has hooks")
    require_batchable_network(objective.network)


def require_batchable_network(network: nn.Module) -> None:
    """Raise `Unbatchable` for hooks and weights of low precision."""
    modules, weights = list(network.modules()), list(network.parameters())
    if (
        any(getattr(torch_modules, f"_global{hooks}") for hooks in _HOOKS)
        or any(getattr(module, hooks) for module in modules for hooks in _HOOKS)
        or any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
        or any(module._state_dict_hooks or module._load_state_dict_pre_hooks for module in modules)
    ):
        raise Unbatchable("the model has hooks")
    if any(weight.dtype not in (torch.float32, torch.float64) for weight in weights):
        raise Unbatchable("the model's weights are neither float32 nor float64")


@contextmanager
def failing_as(refusal: Exception) -> Iterator[None]:
    """Turn whatever the user's code raises into `refusal`."""
    try:
        yield
    except (Unbatchable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise refusal from error


@contextmanager
def without_side_effects(owner: nn.Module, device: torch.device) -> Iterator[None]:
    """Refuse a trial step that draws random numbers or changes an attribute, and restore the attributes."""
    buffers = [(buffer, buffer.clone()) for buffer in owner.buffers()]
    before, draws = _fingerprints(owner), Generators.now(device).comparable()
    with without_traces(owner):
        try:
            yield
        finally:
            drew, changed = Generators.now(device).comparable() != draws, _fingerprints(owner) != before
            for buffer, kept in buffers if changed else ():
                buffer.data = kept
    if drew:
        raise Unbatchable("a step draws random numbers")
    if changed:
        raise Unbatchable("a step changes the state of the model or the objective")


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}


def _fingerprints(owner: nn.Module) -> list[Any]:
    """Identities and version counters, which differ once an attribute, buffer or weight has changed."""
    values = [value for module in owner.modules() for value in _attributes(module).values()]
    return [_fingerprint(value) for value in (*values, *owner.parameters())]


def _fingerprint(value: Any, depth: int = 1) -> Any:
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if depth and type(value) in (list, dict):
        return [_fingerprint(item, 0) for item in (value.values() if isinstance(value, dict) else value)]
    return id(value)
