"""Max pooling and average pooling. A kernel's `windows` are [places, taps], in registers."""

import math

import numpy as np

from fl_unlearn.engine.executors.batching.tracing import NoFastPath, Op, pair
from fl_unlearn.engine.executors.compiled import kernels
from fl_unlearn.engine.executors.compiled.layers import Layer, as_image, result
from fl_unlearn.engine.executors.compiled.machine import Indices, Table, Vectors
from fl_unlearn.engine.executors.compiled.program import Address, PerSample, Program, Value
from fl_unlearn.engine.executors.compiled.simd import filled, where
from fl_unlearn.engine.executors.compiled.weights import Weights

_POOL_ARGUMENTS = {
    "max_pool2d": ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    "avg_pool2d": ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"),
}


def pool(program: Program, weights: Weights, op: Op, x: Value) -> Layer:
    x, restored = as_image(program, x)
    out, winners = pooled(program, op, x)

    def backward(grad: Address) -> Address:
        program.call(kernels.zero, x_grad := program.like(x), program.registers(x))
        kernel = max_pool_backward if winners else mean_pool_backward
        program.call(kernel, grad, x_grad, *winners, *_geometry(program, op, x))
        return restored(x_grad)

    return out, backward


def pooled(program: Program, op: Op, x: Value) -> tuple[Value, list[Address]]:
    """The forward pass. For a maximum, also where it records the tap that won each number."""
    out = result(program, op.shape, x.needs_gradient)
    winners = [program.like(out)] if op.kind == "max_pool" else []
    kernel = max_pool if winners else mean_pool
    program.call(kernel, x.address, out.address, *winners, *_geometry(program, op, x))
    return out, winners


def _geometry(program: Program, op: Op, x: Value) -> tuple[Table, PerSample, int, int, int]:
    pixels, vectors = windows_of(op, x.offsets[0]) // program.lanes, -(-op.shape[0] // program.lanes)
    windows = pixels[:, None] + np.arange(vectors)[:, None]
    return windows, PerSample(1), x.size // program.lanes, len(pixels) * vectors, pixels.shape[1]


def windows_of(op: Op, pixels: Table) -> Table:
    """[windows, pixels in one]. Past the border, a maximum's window repeats its nearest pixel."""
    name, sides = getattr(op.function, "__name__", ""), op.shape[1:] or (1, 1)
    given = dict(zip(_POOL_ARGUMENTS.get(name, ["dim"]), op.args, strict=False)) | dict(op.options)
    if name in _POOL_ARGUMENTS:
        kernel, padding = pair(given["kernel_size"]), pair(given.get("padding", 0))
        stride = pair(given.get("stride") or kernel)
        is_plain = op.kind == "max_pool" or not (any(padding) or given.get("ceil_mode"))
        is_known = is_plain and pair(given.get("dilation", 1)) == (1, 1) and not given.get("divisor_override")
    else:
        kernel = stride = tuple(whole // side for whole, side in zip(pixels.shape, sides, strict=True))
        padding, is_even = (0, 0), not np.mod(pixels.shape, sides).any()
        is_mean = op.kind == "mean" and given.get("dim") in ((2, 3), (-2, -1))
        is_known = is_even and (is_mean or name == "adaptive_avg_pool2d")
    if not is_known:
        raise NoFastPath
    rows, columns = (
        np.clip(step * np.arange(side)[:, None] + np.arange(length) - margin, 0, whole - 1)
        for side, length, step, margin, whole in zip(
            sides, kernel, stride, padding, pixels.shape, strict=True
        )
    )
    return pixels[rows[:, None, :, None], columns[None, :, None, :]].reshape(math.prod(sides), -1)


def max_pool(
    x: Vectors,
    out: Vectors,
    winners: Vectors,
    windows: Indices,
    batch: int,
    size: int,
    places: int,
    taps: int,
) -> None:
    """As in torch, the first of equal numbers wins, and so does NaN."""
    for sample in range(batch):
        for place in range(places):
            best, winner = x[sample * size + windows[place * taps]], filled(x, 0)
            for tap in range(1, taps):
                other = x[sample * size + windows[place * taps + tap]]
                loses = other <= best
                winner = where(loses, winner, tap)
                best = where(loses, best, where(best == best, other, best))
            out[sample * places + place], winners[sample * places + place] = best, winner


def max_pool_backward(
    grad: Vectors, out: Vectors, winners: Vectors, windows: Indices,
    batch: int, size: int, places: int, taps: int,
) -> None:  # fmt: skip
    """Adds to `out`."""
    for sample in range(batch):
        for place in range(places):
            own, winner = grad[sample * places + place], winners[sample * places + place]
            for tap in range(taps):
                out[sample * size + windows[place * taps + tap]] += where(winner == tap, own, 0)


def mean_pool(
    x: Vectors, out: Vectors, windows: Indices, batch: int, size: int, places: int, taps: int
) -> None:
    for sample in range(batch):
        for place in range(places):
            total = filled(x, 0)
            for tap in range(taps):
                total += x[sample * size + windows[place * taps + tap]]
            out[sample * places + place] = total / taps


def mean_pool_backward(
    grad: Vectors, out: Vectors, windows: Indices, batch: int, size: int, places: int, taps: int
) -> None:
    """Adds to `out`."""
    for sample in range(batch):
        for place in range(places):
            share = grad[sample * places + place] / taps
            for tap in range(taps):
                out[sample * size + windows[place * taps + tap]] += share
