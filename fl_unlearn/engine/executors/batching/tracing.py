"""Reads a network as a graph of known operations, by watching the torch calls of a trial pass.

What the network does decides, not its class, so a user's own module is read like an `nn.Sequential`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_unlearn.tasks import predict

Kind = Literal[
    "linear", "conv", "pooled_conv", "relu", "max_pool", "pool", "elementwise", "softmax", "reshape",
    "sum", "mean", "dropout", "batch_norm", "group_norm", "layer_norm",
]  # fmt: skip

_NAMES: dict[Kind, str] = {
    "linear": "linear",
    "conv": "conv2d",
    "relu": "relu relu_",
    "max_pool": "max_pool2d",
    "pool": "avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d",
    "elementwise": "tanh sigmoid gelu silu elu selu celu leaky_relu relu6 hardtanh hardswish hardsigmoid "
    "mish softplus softsign add sub mul div",
    "softmax": "softmax log_softmax",
    "reshape": "flatten unflatten view reshape squeeze unsqueeze contiguous",
    "mean": "mean",
}
_KINDS = {
    getattr(space, name): kind
    for kind, names in _NAMES.items()
    for name in names.split()
    for space in (torch, functional, Tensor)
    if hasattr(space, name)
}
_SUMS = (torch.add, Tensor.add, Tensor.add_)
_DROPOUTS = (functional.dropout, functional.dropout2d)
_NORMS: dict[Any, Kind] = {
    functional.batch_norm: "batch_norm",
    functional.group_norm: "group_norm",
    functional.layer_norm: "layer_norm",
}
_SIZES = (Tensor.size, Tensor.shape, Tensor.numel, Tensor.__len__)
_TRAITS = (Tensor.dim, Tensor.ndim, Tensor.dtype, Tensor.device)
_CONV_DEFAULTS = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


class NoFastPath(Exception):
    """The network or its loss does something that this executor has no rule for, so another must run it."""


@dataclass(frozen=True)
class Op:
    """One traced operation. A layer names its weights, and anything else keeps its `function`."""

    kind: Kind
    shape: tuple[int, ...]
    """Of one sample's result."""
    function: Callable[..., Tensor] | None = None
    args: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    weight: str = ""
    bias: str | None = None
    statistics: tuple[str, ...] = ()
    """The names of a BatchNorm's running mean and variance."""
    inputs: tuple[int, ...] = ()
    """0 is the network's input, and n is the result of the nth operation."""

    def __call__(self, x: Tensor) -> Tensor:
        assert self.function
        return self.function(x, *self.args, **dict(self.options))


@dataclass(frozen=True)
class Graph:
    """A network as a sequence of operations, of which the last gives its output."""

    shape: tuple[int, ...]
    """Of one input."""
    ops: tuple[Op, ...]
    counters: tuple[str, ...]
    """The buffers that count BatchNorm's batches."""
    asks_size: bool
    """The network reads a tensor's size, and so may branch on the batch's."""

    @property
    def weights(self) -> list[str]:
        return [name for op in self.ops for name in (op.weight, op.bias) if name]

    @property
    def matrices(self) -> list[str]:
        return [op.weight for op in self.ops if op.kind == "linear"]

    @cached_property
    def dropouts(self) -> list[Op]:
        return [op for op in self.ops if op.kind == "dropout"]

    @property
    def convolves(self) -> bool:
        return any(op.kind in ("conv", "pooled_conv") for op in self.ops)

    @property
    def is_chain(self) -> bool:
        """Whether each operation takes the result of the one before, and none normalises or drops."""
        others = ("mean", "dropout", *_NORMS.values())
        in_line = all(op.inputs == (at,) and op.kind not in others for at, op in enumerate(self.ops))
        return in_line and not self.counters


def trace(network: nn.Module, sample: Tensor, sizes: Callable[[], set[int]]) -> tuple[Graph, Tensor]:
    """The graph, and the output for `sample`, a batch of one. Raises `NoFastPath`.

    A network that asks for a tensor's size may branch on it, so it is also tried at each of `sizes()`.
    """
    names = {id(tensor): name for name, tensor in (*network.named_parameters(), *network.named_buffers())}
    graph, output = _trace(network, names, sample.clone())
    for size in {3, *(sizes() if graph.asks_size else ())} - {1}:
        if _trace(network, names, torch.cat([sample] * size))[0] != graph:
            raise NoFastPath
    entries = (
        *network.named_parameters(remove_duplicate=False),
        *network.named_buffers(remove_duplicate=False),
    )
    used = [*graph.weights, *(name for op in graph.ops for name in op.statistics)]
    is_tied = len(entries) > len(names) or len(set(used)) < len(used)
    read = {number for op in graph.ops for number in op.inputs}
    if is_tied or not graph.weights or len(read) < len(graph.ops):
        raise NoFastPath
    return graph, output


def _trace(network: nn.Module, names: dict[int, str], x: Tensor) -> tuple[Graph, Tensor]:
    with torch.enable_grad(), _Tracer(names, x) as tracer:
        output = predict(network, x)
    if tracer.broken or tracer.number_of(output) != len(tracer.ops):
        raise NoFastPath
    return Graph(tuple(x.shape[1:]), tuple(tracer.ops), tuple(tracer.counters), tracer.asked_size), output


def tensors_in(values: Any) -> Iterator[Tensor]:
    """Every tensor in nested lists, tuples and dictionaries."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple | dict):
        for value in values.values() if isinstance(values, dict) else values:
            yield from tensors_in(value)


class _Tracer(TorchFunctionMode):
    """Records each torch call as an `Op`, and raises `NoFastPath` at an unknown one.

    Dropout and normalisation are recorded but not run, so nothing is drawn and no statistic changes.
    """

    def __init__(self, names: dict[int, str], x: Tensor):
        super().__init__()
        self.names = names
        self.results = {id(x): (x, 0, x._version)}  # holds each tensor, so that its id stays its own
        self.ops: list[Op] = []
        self.counters: list[str] = []
        self.broken = self.asked_size = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        query = getattr(func, "__self__", None) if getattr(func, "__name__", "") == "__get__" else func
        if query in _SIZES or query in _TRAITS:
            self.asked_size |= query in _SIZES
            return func(*args, **kwargs)
        # Stays set if this call is refused, even where the network catches the exception.
        broken, self.broken = self.broken, True
        if not args or not torch.is_grad_enabled():
            raise NoFastPath
        result = self._record(func, args[0], tuple(args[1:]), kwargs)
        self.broken = broken
        return result

    def number_of(self, tensor: Any) -> int:
        """Which result it is. One that has since been changed through a view is none."""
        _, number, version = self.results.get(id(tensor), (None, 0, None))
        if version is None or version != tensor._version:
            raise NoFastPath
        return number

    def _record(self, func: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if func is Tensor.add_ and id(x) in self.names and x.dtype == torch.int64 and args == (1,):
            self.counters.append(self.names[id(x)])
            return x
        inputs = [self.number_of(x)]
        if func is functional.dropout and not (kwargs["training"] and kwargs["p"]):
            return x
        if func in _DROPOUTS:
            op = _dropout(func, x, kwargs)
            result = x.mul_(1) if kwargs["inplace"] else x.clone()
        elif func in _NORMS:
            op, result = self._norm(_NORMS[func], x, args, kwargs), x.clone()
        elif func in _SUMS and len(args) == 1 and isinstance(args[0], Tensor):
            if kwargs or args[0].shape != x.shape:
                raise NoFastPath
            inputs.append(self.number_of(args[0]))
            op, result = Op("sum", tuple(x.shape[1:])), func(x, *args)
        elif (result := func(x, *args, **kwargs)) is x and func in (Tensor.float, Tensor.to):
            return x
        else:
            op = self._op(func, x, args, kwargs, result)
        self.ops.append(replace(op, inputs=tuple(inputs)))
        self.results[id(result)] = (result, len(self.ops), result._version)
        return result

    def _name(self, tensor: Tensor | None) -> str | None:
        if tensor is not None and id(tensor) not in self.names:
            raise NoFastPath
        return self.names.get(id(tensor))

    def _norm(self, kind: Kind, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        options, shape = dict(kwargs), tuple(x.shape[1:])
        weight, bias = self._name(options.pop("weight")), self._name(options.pop("bias"))
        if kind != "batch_norm":
            return Op(kind, shape, None, _frozen(args), _frozen(options), weight or "", bias)
        statistics = tuple(name for tensor in args if (name := self._name(tensor)))
        return Op(kind, shape, None, (), _frozen(options), weight or "", bias, statistics)

    def _op(self, func: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Op:
        kind = _KINDS.get(func)
        if kind is None or not isinstance(result, Tensor) or not x.is_floating_point():
            raise NoFastPath
        if result.shape[:1] != x.shape[:1] or result.dtype != x.dtype:
            raise NoFastPath
        shape = tuple(result.shape[1:])
        if x.dim() != {"linear": 2, "softmax": 2, "conv": 4, "max_pool": 4, "pool": 4, "mean": 4}.get(
            kind, x.dim()
        ):
            raise NoFastPath
        if kind in ("linear", "conv"):
            return self._layer(kind, shape, dict(zip(_CONV_DEFAULTS, args, strict=False)) | kwargs)
        if any(True for _ in tensors_in((args, kwargs))):
            raise NoFastPath
        if kind == "softmax" and (args[0] if args else kwargs.get("dim")) not in (1, -1):
            raise NoFastPath
        if kind in ("reshape", "relu"):
            return Op(kind, shape)
        options = kwargs | ({"inplace": False} if "inplace" in kwargs else {})
        return Op(kind, shape, func, _frozen(args), _frozen(options))

    def _layer(self, kind: Kind, shape: tuple[int, ...], given: dict[str, Any]) -> Op:
        options: dict[str, Any] = _CONV_DEFAULTS | given
        weight, bias = options.pop("weight"), options.pop("bias")
        if not all(isinstance(t, nn.Parameter) for t in tensors_in((weight, bias))) or weight.dim() < 2:
            raise NoFastPath
        if bias is not None and bias.shape != weight.shape[:1]:
            raise NoFastPath
        stride, dilation = pair(options["stride"]), pair(options["dilation"])
        padding = options["padding"]
        if isinstance(padding, str):
            both_sides = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
            if padding == "same" and any(pixels % 2 for pixels in both_sides):
                raise NoFastPath
            padding = [pixels // 2 for pixels in both_sides] if padding == "same" else 0
        args = (stride, pair(padding), dilation, options["groups"]) if kind == "conv" else ()
        return Op(kind, shape, None, args, (), self._name(weight) or "", self._name(bias))


def _dropout(function: Callable[..., Tensor], x: Tensor, options: dict[str, Any]) -> Op:
    """In any other layout, or for images without a batch, torch draws the masks in another order."""
    if not x.is_contiguous() or (function is functional.dropout2d and x.dim() != 4):
        raise NoFastPath
    return Op("dropout", tuple(x.shape[1:]), function, (), _frozen(options | {"inplace": False}))


def _frozen(value: Any) -> Any:
    """With tuples for its lists and dictionaries, so that a graph can be hashed."""
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def pair(value: int | Sequence[int]) -> tuple[int, ...]:
    """A size for the height and one for the width, as torch reads the argument."""
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
