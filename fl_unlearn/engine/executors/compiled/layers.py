"""What the rules for all kinds of operation share, and the rules for the simplest.

A rule adds the forward calls, and returns the result with a function that adds the backward calls. Given the
gradient at the result, that steps the rule's weights, and returns the gradient at the input if it needs one.
Images are channels last, with each pixel's channels filled up to whole registers.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fl_unlearn.engine.executors.batching.tracing import NoFastPath, Op
from fl_unlearn.engine.executors.compiled import kernels
from fl_unlearn.engine.executors.compiled.machine import Table
from fl_unlearn.engine.executors.compiled.program import Address, PerSample, Program, Value
from fl_unlearn.engine.executors.compiled.weights import Weights

Backward = Callable[[Address], Address]
Layer = tuple[Value, Backward]


def channels_last(shape: tuple[int, ...], pitch: int) -> tuple[Table, int]:
    """The offsets of a sample [channels, ...] whose pixels are `pitch` numbers apart, and its size."""
    pixels = math.prod(shape[1:])
    return (np.arange(shape[0])[:, None] + pitch * np.arange(pixels)).reshape(shape), pitch * pixels


def result(program: Program, shape: tuple[int, ...], needs_gradient: bool) -> Value:
    """Room for a result."""
    offsets, size = channels_last(shape, program.padded(shape[0]))
    return Value(program.allocate(program.batch * size), offsets, size, needs_gradient)


def moved(program: Program, x: Value, offsets: Table, size: int) -> Layer:
    """The value in another layout."""
    if size == x.size and np.array_equal(offsets, x.offsets):
        return x, lambda grad: grad
    lanes, order = program.lanes, np.argsort(offsets, axis=None)
    sources, targets = x.offsets.ravel()[order], offsets.ravel()[order]
    registers = np.unique(np.stack([sources, targets]) // lanes, axis=1)
    keeps_lanes = np.array_equal(sources % lanes, targets % lanes)
    is_whole = keeps_lanes and all(len(np.unique(own)) == len(own) for own in registers)
    kernel, unit = (kernels.move_vectors, lanes) if is_whole else (kernels.move, 1)
    sources, targets = registers if is_whole else (sources, targets)
    here, there = (sources, x.size // unit), (targets, size // unit)
    out = Value(program.allocate(program.batch * size), offsets, size, x.needs_gradient)
    program.call(kernel, x.address, *here, out.address, *there, PerSample(1), len(sources))

    def backward(grad: Address) -> Address:
        if not x.needs_gradient:
            return grad
        program.call(kernel, grad, *there, x_grad := program.like(x), *here, PerSample(1), len(sources))
        return x_grad

    return out, backward


def as_image(program: Program, x: Value) -> Layer:
    return moved(program, x, *channels_last(x.offsets.shape, program.padded(len(x.offsets))))


def reshape(program: Program, weights: Weights, op: Op, x: Value) -> Layer:
    return replace(x, offsets=x.offsets.reshape(op.shape)), lambda grad: grad


def relu(program: Program, weights: Weights, op: Op, x: Value) -> Layer:
    out = replace(x, address=program.like(x))
    program.call(kernels.gate, x.address, x.address, out.address, program.registers(x))

    def backward(grad: Address) -> Address:
        program.call(kernels.gate, grad, out.address, x_grad := program.like(x), program.registers(x))
        return x_grad

    return out, backward


def dropout(program: Program, weights: Weights, op: Op, x: Value, mask: Value) -> Layer:
    out, factors = replace(x, address=program.like(x)), moved(program, mask, x.offsets, x.size)[0].address
    program.call(kernels.multiply, x.address, factors, out.address, program.registers(x))

    def backward(grad: Address) -> Address:
        program.call(kernels.multiply, grad, factors, x_grad := program.like(x), program.registers(x))
        return x_grad

    return out, backward


def residual_sum(program: Program, weights: Weights, op: Op, x: Value, y: Value) -> Layer:
    if x.size != y.size or not np.array_equal(x.offsets, y.offsets):
        raise NoFastPath
    out = replace(x, address=program.like(x), needs_gradient=x.needs_gradient or y.needs_gradient)
    program.call(kernels.add, x.address, y.address, out.address, program.registers(x))
    return out, lambda grad: grad
