"""Large linear layers through oneDNN on AMD's AVX-512 cores, where torch's own product runs at half speed.

oneDNN's layer has no second derivative, so only an operation that is `first_order` may use it.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_unlearn.data.samples import Samples
from fl_unlearn.engine.executors.channels_last import graph_of

FEWEST_WEIGHTS, FEWEST_ROWS = 100_000, 64
"""Below either, converting the layout costs what the product saves."""


@cache
def is_faster() -> bool:
    """By the CPU's make and features: a timing would give other bits from run to run."""
    from llvmlite.binding import get_host_cpu_name

    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(is_wide and torch.backends.mkldnn.is_available() and get_host_cpu_name().startswith("znver"))


def suits(network: nn.Module, samples: Samples) -> bool:
    """Whether the network is a graph of known operations, with a large matrix, on such a CPU."""
    return (
        any(map(_is_large, network.parameters())) and is_faster() and graph_of(network, samples) is not None
    )


def _is_large(weight: torch.Tensor) -> bool:
    is_matrix = weight.dim() == 2 and weight.dtype == torch.float32 and weight.is_cpu
    return is_matrix and weight.numel() >= FEWEST_WEIGHTS


class OneDnnLinear(TorchFunctionMode):
    """Gives a large linear layer its input in oneDNN's layout, by which torch chooses that library."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1 and _is_large(args[1]) and len(args[0]) >= FEWEST_ROWS:
            return func(args[0].to_mkldnn(), *args[1:], **(kwargs or {})).to_dense()
        return func(*args, **(kwargs or {}))
