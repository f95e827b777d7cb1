"""Faster forward passes for a chain of convolutions on a CPU, where max pooling wants `channels_last`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fl_unlearn.data.samples import Samples
from fl_unlearn.engine.executors.batching.batchability import (
    Unbatchable,
    failing_as,
    require_batchable_network,
    without_side_effects,
)
from fl_unlearn.engine.executors.batching.tracing import Graph, NoFastPath, trace
from fl_unlearn.engine.executors.loop import local_context
from fl_unlearn.models.normalisation import has_batch_norm

BATCH_SIZE = 64
"""A batch whose activations still fit the CPU's cache."""


def suits(network: nn.Module, samples: Samples) -> bool:
    """Whether the network convolves on a CPU, and does nothing that could depend on a tensor's layout."""
    if has_batch_norm(network) or not any(
        weight.dim() == 4 and weight.is_cpu for weight in network.parameters()
    ):
        return False
    graph = graph_of(network, samples)
    return graph is not None and graph.is_chain and graph.convolves


def graph_of(network: nn.Module, samples: Samples) -> Graph | None:
    """The graph of a network on a CPU, if it does only known operations."""
    if samples.collated_by:
        return None
    cpu = torch.device("cpu")
    with local_context(0, cpu):  # reading a sample, and the trial, may draw random numbers
        sample = samples.at(slice(1)).take()[0].to(cpu)
        try:
            require_batchable_network(network)
            with without_side_effects(network, cpu), failing_as(NoFastPath()):
                return trace(network, sample, set)[0]
        except (NoFastPath, Unbatchable):
            return None


class ChannelsLast(TorchFunctionMode):
    """While no gradient is wanted, convolutions give `channels_last`. The network's own code still runs."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d and len(args) > 1 and not torch.is_grad_enabled():
            args = (args[0], args[1].to(memory_format=torch.channels_last), *args[2:])
        elif func is Tensor.view:
            with suppress(RuntimeError):  # the layout may not allow it
                return func(*args, **kwargs)
            args = (args[0].contiguous(), *args[1:])
        return func(*args, **kwargs)
