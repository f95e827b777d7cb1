"""Linear layers and convolutions. Both multiply patches of their input by a matrix of filters."""

from dataclasses import dataclass

import numpy as np

from fl_unlearn.engine.executors.batching.tracing import NoFastPath, Op
from fl_unlearn.engine.executors.compiled import kernels, sparse
from fl_unlearn.engine.executors.compiled.layers import Backward, Layer, channels_last, moved, result
from fl_unlearn.engine.executors.compiled.machine import Table
from fl_unlearn.engine.executors.compiled.pooling import pooled, windows_of
from fl_unlearn.engine.executors.compiled.product import product
from fl_unlearn.engine.executors.compiled.program import Address, PerSample, Program, Value
from fl_unlearn.engine.executors.compiled.weights import Weights


@dataclass(frozen=True)
class _Patches:
    """What a layer multiplies by its weights. A linear layer's only patch is the whole sample."""

    x: Value
    corners: Table
    """Where each patch of a sample starts."""
    taps: Table
    """From there, the input that each of a filter's weights meets."""
    covered: Table
    """[runs, numbers]. From there too, the whole registers that hold the taps."""


def linear(program: Program, weights: Weights, op: Op, x: Value) -> Layer:
    patches = _Patches(x, np.zeros(1, np.int64), x.offsets, np.arange(x.size)[None])
    filters = _Filters(program, weights, op, patches)
    return filters.out, filters.backward


def convolution(program: Program, weights: Weights, op: Op, x: Value) -> Layer:
    patches, unframed = _framed(program, weights, op, x)
    filters = _Filters(program, weights, op, patches)
    return filters.out, lambda grad: unframed(filters.backward(grad))


def pooled_convolution(program: Program, weights: Weights, op: Op, x: Value) -> Layer:
    """With max pooling after it, most of a convolution's gradient is zero."""
    (patches, unframed), pool = _framed(program, weights, op, x), dict(op.options)["pool"]
    filters = _Filters(program, weights, op, patches)
    out, (winners,) = pooled(program, pool, filters.out)
    windows = windows_of(pool, patches.corners)
    return out, lambda grad: unframed(filters.sparse_backward(grad, winners, windows))


def _framed(program: Program, weights: Weights, op: Op, x: Value) -> tuple[_Patches, Backward]:
    """A convolution's patches, in a copy of the input that has its padding."""
    stride, (top, left), dilation, groups = op.args
    if (dilation, groups) != ((1, 1), 1):
        raise NoFastPath
    (channels, height, width), (*_, tall, wide) = x.offsets.shape, weights.shapes[op.weight]
    pitch = program.padded(channels) if x.needs_gradient else channels
    framed, size = channels_last((channels, height + 2 * top, width + 2 * left), pitch)
    x, unframed = moved(program, x, framed[:, top : top + height, left : left + width], program.padded(size))
    corners = framed[0, :: stride[0], :: stride[1]][: op.shape[1], : op.shape[2]]
    covered = framed[0, :tall, :1] + np.arange(program.padded(wide * pitch))
    return _Patches(x, corners, framed[:, :tall, :wide], covered), unframed


class _Filters:
    """Adds a layer's forward call, and offers its backward calls.

    The weight is [taps, filters], with the taps in the order in which they lie in memory, and then a row of
    zeros. Flipped, it is [filters, covered], and that row fills the places that are not taps.
    """

    def __init__(self, program: Program, weights: Weights, op: Op, patches: _Patches):
        self.program, self.weights, self.op, self.patches = program, weights, op, patches
        x, self.width = patches.x, (width := program.padded(op.shape[0]))
        self.out = result(program, op.shape, x.needs_gradient or weights.any_trained(op.weight, op.bias))
        self.taps, ranks = np.unique(patches.taps.ravel(), return_inverse=True)
        self.weight = weights.place(op.weight, np.arange(op.shape[0])[:, None] + width * ranks, spare=width)
        self.bias = weights.place(op.bias) if op.bias else program.allocate(width)
        self.corners, self.places = program.rows(x.size, patches.corners), PerSample(patches.corners.size)
        self.outputs = width * np.arange(len(self.corners))
        factors = x.address, self.corners, self.taps, self.weight, width * np.arange(len(self.taps))
        sums = self.bias, 0 * self.outputs, self.out.address, self.outputs
        program.call(product, *factors, *sums, [1], self.places, len(self.taps), width // program.lanes)

    def backward(self, grad: Address) -> Address:
        """See `layers`."""
        program, x, covered, x_grad = self.program, self.patches.x, self.patches.covered, grad
        if x.needs_gradient:
            (flipped, x_grad), filters = self._begin_input_gradient(), np.arange(self.op.shape[0])
            for number, run in enumerate(covered):
                factors = grad, self.outputs, filters, flipped + number * len(run), covered.size * filters
                total, vectors = (x_grad + int(run[0]), self.corners), len(run) // program.lanes
                program.call(product, *factors, *total, *total, [1], self.places, len(filters), vectors)
        if self.weights.any_trained(self.op.weight):
            a, b = (x.address, self.corners), (grad, self.outputs)
            self.weights.step_by_product(
                self.op.weight, self.weight, a, self.taps, b, self.places, self.width
            )
        self._step_bias(grad, self.places)
        return x_grad

    def sparse_backward(self, grad: Address, winners: Address, windows: Table) -> Address:
        """`backward` from the gradient after max pooling. `windows` has the corners of their patches."""
        program, x, covered, x_grad = self.program, self.patches.x, self.patches.covered, grad
        entries = sparse.listed(program, grad, winners, windows, self.op.shape[0], x.size)
        patch = covered.ravel()[:: program.lanes], covered.size // program.lanes
        if x.needs_gradient:
            flipped, x_grad = self._begin_input_gradient()
            program.call(sparse.input_gradient, flipped, x_grad, *patch, *entries)
        if self.weights.any_trained(self.op.weight):
            flipped, count = program.allocate(self.width * covered.size), len(self.taps) * self.width
            program.call(kernels.zero, flipped, self.width * covered.size // program.lanes)
            program.call(sparse.weight_gradient, x.address, flipped, *patch, *entries)
            weight_grad, (taps, filters) = program.allocate(count + self.width), self._flip()
            program.call(kernels.transpose, flipped, *filters, weight_grad, *taps)
            self.weights.step(self.op.weight, self.weight, weight_grad, count)
        self._step_bias(grad, PerSample(len(windows)))
        return x_grad

    def _flip(self) -> tuple[tuple[Table, int], tuple[Table, int]]:
        """The rows of the weight and of its flipped form, each with their number."""
        covered = self.patches.covered
        is_tap = np.isin(covered[0], self.taps[: len(self.taps) // len(covered)])
        rows = np.where(is_tap, np.searchsorted(self.taps, covered), len(self.taps))
        return (self.width * rows, rows.size), (rows.size * np.arange(self.width), self.width)

    def _begin_input_gradient(self) -> tuple[Address, Address]:
        """The flipped weight, and zeros to add the gradient to."""
        program, x, (taps, filters) = self.program, self.patches.x, self._flip()
        flipped, x_grad = program.allocate(self.width * self.patches.covered.size), program.like(x)
        program.call(kernels.transpose, self.weight, *taps, flipped, *filters)
        program.call(kernels.zero, x_grad, program.registers(x))
        return flipped, x_grad

    def _step_bias(self, grad: Address, places: PerSample) -> None:
        if (name := self.op.bias) and self.weights.any_trained(name):
            ones, row = ([1.0], 0 * self.outputs), np.zeros(1, np.int64)
            self.weights.step_by_product(name, self.bias, ones, row, (grad, self.outputs), places, self.width)
