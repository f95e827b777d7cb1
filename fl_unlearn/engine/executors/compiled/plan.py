"""Turns a traced graph into the program of a client's local training."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from fl_unlearn.engine.executors.batching.optimizers import BatchedOptimizer
from fl_unlearn.engine.executors.batching.tracing import Graph, NoFastPath, Op
from fl_unlearn.engine.executors.compiled import filters, kernels, layers, norms, pooling
from fl_unlearn.engine.executors.compiled.layers import Backward, Layer, moved
from fl_unlearn.engine.executors.compiled.machine import Table, Variable
from fl_unlearn.engine.executors.compiled.program import Address, PerSample, Program, Value
from fl_unlearn.engine.executors.compiled.weights import Weights
from fl_unlearn.tensors import Tensors

RULES: dict[str, Callable[..., Layer]] = {
    "linear": filters.linear,
    "conv": filters.convolution,
    "pooled_conv": filters.pooled_convolution,
    "relu": layers.relu,
    "reshape": layers.reshape,
    "dropout": layers.dropout,
    "sum": layers.residual_sum,
    **dict.fromkeys(("max_pool", "pool", "mean"), pooling.pool),
    **dict.fromkeys(("batch_norm", "group_norm", "layer_norm"), norms.norm),
}
SMALL_PLAN = 300_000
"""In weights and pixels, for each of which a plan takes some tens of bytes."""


@dataclass(frozen=True)
class Recipe:
    """All that a program depends on."""

    graph: Graph
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    optimizers: tuple[tuple[str, BatchedOptimizer], ...]
    dtype: torch.dtype
    batch: int
    """The most samples in a step."""
    proximal: float
    is_corrected: bool

    @property
    def weights(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    @property
    def activations(self) -> int:
        """At least so many numbers are kept for a batch."""
        return self.batch * sum(math.prod(op.shape) for op in self.graph.ops if op.kind != "reshape")

    @property
    def pixels(self) -> int:
        """In a batch's results of all convolutions and linear layers."""
        return self.batch * sum(
            math.prod(op.shape[1:]) for op in self.graph.ops if op.kind in ("conv", "linear")
        )


@dataclass(frozen=True, eq=False)
class Plan:
    """A finished program. It keeps a client's weights as one row of numbers."""

    program: Program
    code: Table
    step: slice
    offsets: Tensors
    """For each tensor, and in its shape, where in the row its numbers are."""

    @property
    def size(self) -> int:
        return self.program.sizes[Variable.WEIGHTS]

    def packed(self, tensors: Tensors) -> Tensor:
        """The tensors as a row. Those that are missing are zero."""
        zero = torch.zeros(1, dtype=self.program.dtype)
        parts = (
            tensors[name].detach().flatten().to(zero) if name in tensors else zero.expand(offsets.numel())
            for name, offsets in self.offsets.items()
        )
        return torch.cat([*parts, zero]).index_select(0, self._sources)

    def unpacked(self, row: Tensor, names: Iterable[str]) -> Tensors:
        """Those of the named tensors that a row holds."""
        found = ((name, self.offsets[name]) for name in names if name in self.offsets)
        return {name: row.index_select(0, at.view(-1)).view(at.shape) for name, at in found}

    @cached_property
    def _sources(self) -> Tensor:
        """The inverse of `offsets`, for the tensors end to end. The row's gaps point past the last number."""
        offsets = torch.cat([own.flatten() for own in self.offsets.values()])
        return torch.full([self.size], len(offsets)).scatter_(0, offsets, torch.arange(len(offsets)))


def plan(recipe: Recipe) -> Plan:
    """Raises `NoFastPath` if an operation has no rule. Several small plans are kept, and one large one."""
    return (_small_plan if recipe.weights + recipe.pixels <= SMALL_PLAN else _large_plan)(recipe)


def _planned(recipe: Recipe) -> Plan:
    graph, program, shapes = recipe.graph, Program(recipe.dtype, recipe.batch), dict(recipe.shapes)
    if not RULES.keys() >= {op.kind for op in graph.ops}:
        raise NoFastPath
    weights = Weights(program, shapes, dict(recipe.optimizers), recipe.proximal, recipe.is_corrected)
    x, *masks = _read(program, recipe)
    values, backwards = [x], list[Backward]()
    for op in _with_pools_joined(graph):
        inputs = [values[number] for number in op.inputs] + ([masks.pop(0)] if op.kind == "dropout" else [])
        value, backward = RULES[op.kind](program, weights, op, *inputs)
        values.append(value)
        backwards.append(backward)

    grads = {len(graph.ops): _loss_gradient(program, values[-1])}
    for number in range(len(graph.ops), 0, -1):
        if not values[number].needs_gradient:
            continue
        grad = backwards[number - 1](grads[number])
        for source in graph.ops[number - 1].inputs:
            grads[source] = _accumulated(program, values[source], grad, grads.get(source))

    own, start = Address(Variable.WEIGHTS), Address(Variable.START)
    vectors = program.sizes[Variable.WEIGHTS] // program.lanes
    program.call(kernels.copy, start, own, vectors, part="begin")
    program.call(kernels.finish, own, start, Variable.SHARE, Variable.TOTAL, vectors, part="end")
    offsets = {name: torch.tensor(own).view(shapes[name]) for name, own in weights.offsets.items()}
    return Plan(program, *program.code(), offsets)


_small_plan, _large_plan = lru_cache(8)(_planned), lru_cache(1)(_planned)


def _with_pools_joined(graph: Graph) -> list[Op]:
    """Max pooling joins the convolution before it, also across a ReLU. An idle reshape takes its place."""
    ops, readers = list(graph.ops), Counter(number for op in graph.ops for number in op.inputs)

    def only_source(op: Op, kind: str) -> int | None:
        number = op.inputs[0]
        return number - 1 if number and readers[number] == 1 and ops[number - 1].kind == kind else None

    for at, op in enumerate(graph.ops):
        relu = only_source(op, "relu")
        convolution = only_source(op if relu is None else ops[relu], "conv")
        if op.kind == "max_pool" and convolution is not None:
            ops[convolution] = replace(ops[convolution], kind="pooled_conv", options=(("pool", op),))
            ops[at] = Op("reshape", op.shape, inputs=op.inputs)
    return ops


def _read(program: Program, recipe: Recipe) -> Iterator[Value]:
    """What a step reads for each sample, end to end: its input, and a mask for each dropout."""
    shapes = [recipe.graph.shape, *(op.shape for op in recipe.graph.dropouts)]
    source = Address(Variable.INPUTS)
    for shape in shapes:
        features, size = math.prod(shape), program.padded(math.prod(shape))
        value = Value(program.allocate(program.batch * size), np.arange(features).reshape(shape), size, False)
        given = source, source, sum(map(math.prod, shapes)), Variable.DECODING, Variable.DECODING
        program.call(kernels.read, *given, Variable.ROWS, value.address, PerSample(1), features, size)
        source += features
        yield value


def _loss_gradient(program: Program, output: Value) -> Address:
    classes = output.offsets.size
    logits, restored = moved(program, output, np.arange(classes), program.padded(classes))
    grad, sizes = program.like(logits), (PerSample(1), classes, logits.size)
    program.call(kernels.cross_entropy_backward, logits.address, Variable.LABELS, grad, *sizes)
    return restored(grad)


def _accumulated(program: Program, value: Value, grad: Address, earlier: Address | None) -> Address:
    """The gradient at a value that several operations read is the sum of theirs."""
    if earlier is None or not value.needs_gradient:
        return grad
    program.call(kernels.add, grad, earlier, total := program.like(value), program.registers(value))
    return total
