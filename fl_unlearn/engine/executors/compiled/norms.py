"""BatchNorm, GroupNorm and LayerNorm.

The kernels' input is [sets, rows, channels], with the channels filling `vectors` registers. Each set has its
own statistics, over its rows and over each `group` of neighbouring channels. Under BatchNorm the batch is one
set, and a group is one channel. Under the others, each sample is a set.
"""

import math

from numba import njit

from fl_unlearn.engine.executors.batching.tracing import NoFastPath, Op
from fl_unlearn.engine.executors.compiled import kernels
from fl_unlearn.engine.executors.compiled.layers import Layer, as_image, result
from fl_unlearn.engine.executors.compiled.machine import Numbers, Vectors
from fl_unlearn.engine.executors.compiled.program import Address, PerSample, Program, Value
from fl_unlearn.engine.executors.compiled.simd import filled, numbers, sqrt
from fl_unlearn.engine.executors.compiled.weights import Weights


def norm(program: Program, weights: Weights, op: Op, x: Value) -> Layer:
    x, restored = as_image(program, x)
    out = result(program, op.shape, x.needs_gradient or weights.any_trained(op.weight, op.bias))
    options, channels, pixels = dict(op.options), op.shape[0], math.prod(op.shape[1:])
    width, eps = program.padded(channels), [options["eps"]]
    vectors = width // program.lanes
    sets: int | PerSample
    rows: int | PerSample
    if op.kind == "batch_norm" and options["training"]:
        sets, rows, group = 1, PerSample(pixels), 1
    elif op.kind == "group_norm" or (op.kind == "layer_norm" and len(op.shape) == len(op.args[0]) == 1):
        sets, rows, group = PerSample(1), pixels, channels // (op.args[0] if op.kind == "group_norm" else 1)
    else:
        raise NoFastPath
    weight = weights.place(op.weight) if op.weight else [1.0] * channels
    bias = weights.place(op.bias) if op.bias else program.allocate(width)
    statistics = [program.allocate(program.batch * width) for _ in range(2)]
    sizes = sets, rows, vectors, program.lanes, channels, group
    program.call(normalise, x.address, out.address, weight, bias, *statistics, eps, *sizes)
    if op.statistics:
        running = map(weights.place, op.statistics)
        program.call(track, *statistics, *running, [options["momentum"]], rows, vectors)

    def backward(grad: Address) -> Address:
        x_grad, sums = program.like(x), program.allocate(4 * width)
        program.call(kernels.zero, sums, 4 * vectors)
        program.call(normalise_backward, x.address, grad, x_grad, weight, *statistics, sums, eps, *sizes)
        for name, address, own in ((op.weight, weight, sums), (op.bias, bias, sums + width)):
            if name and weights.any_trained(name) and isinstance(address, Address):
                weights.step(name, address, own, width)
        return restored(x_grad)

    return out, backward


@njit(error_model="numpy")
def _average_groups(values: Numbers, first: int, channels: int, group: int) -> None:
    for low in range(first, first + channels, group):
        total = 0.0
        for at in range(low, low + group):
            total += values[at]
        for at in range(low, low + group):
            values[at] = total / group


def normalise(
    x: Vectors, out: Vectors, weight: Vectors, bias: Vectors, mean: Vectors, variance: Vectors, eps: Numbers,
    sets: int, rows: int, vectors: int, lanes: int, channels: int, group: int,
) -> None:  # fmt: skip
    """`mean` and `variance` are [sets, channels], and are written too."""
    for own in range(sets):
        first, end, stats = own * rows * vectors, (own + 1) * rows * vectors, own * vectors
        for column in range(vectors):
            total = filled(x, 0)
            for at in range(first + column, end, vectors):
                total += x[at]
            mean[stats + column] = total / rows
        _average_groups(numbers(mean), stats * lanes, channels, group)
        for column in range(vectors):
            total, centre = filled(x, 0), mean[stats + column]
            for at in range(first + column, end, vectors):
                total += (x[at] - centre) * (x[at] - centre)
            variance[stats + column] = total / rows
        _average_groups(numbers(variance), stats * lanes, channels, group)
        for column in range(vectors):
            centre, shift = mean[stats + column], bias[column]
            scale = weight[column] / sqrt(variance[stats + column] + eps[0])
            for at in range(first + column, end, vectors):
                out[at] = (x[at] - centre) * scale + shift


def normalise_backward(
    x: Vectors, grad: Vectors, out: Vectors, weight: Vectors, mean: Vectors, variance: Vectors, sums: Vectors,
    eps: Numbers, sets: int, rows: int, vectors: int, lanes: int, channels: int, group: int,
) -> None:  # fmt: skip
    """`sums` is [4, channels], and zero at first. Its first rows get the weight's gradient and the bias's."""
    for own in range(sets):
        first, end, stats = own * rows * vectors, (own + 1) * rows * vectors, own * vectors
        for column in range(vectors):
            centre, inverse = mean[stats + column], 1 / sqrt(variance[stats + column] + eps[0])
            along_x, total = filled(x, 0), filled(x, 0)
            for at in range(first + column, end, vectors):
                along_x += grad[at] * (x[at] - centre)
                total += grad[at]
            sums[column] += along_x * inverse
            sums[vectors + column] += total
            sums[2 * vectors + column] = weight[column] * along_x * inverse * inverse / rows
            sums[3 * vectors + column] = weight[column] * total / rows
        for row in range(2, 4):
            _average_groups(numbers(sums), row * vectors * lanes, channels, group)
        for column in range(vectors):
            centre, inverse = mean[stats + column], 1 / sqrt(variance[stats + column] + eps[0])
            scale, slope, offset = weight[column], sums[2 * vectors + column], sums[3 * vectors + column]
            for at in range(first + column, end, vectors):
                out[at] = (grad[at] * scale - (x[at] - centre) * slope - offset) * inverse


def track(
    mean: Vectors, variance: Vectors, running_mean: Vectors, running_variance: Vectors, momentum: Numbers,
    rows: int, vectors: int,
) -> None:  # fmt: skip
    """BatchNorm's running statistics, of which the variance is unbiased."""
    for at in range(vectors):
        running_mean[at] += momentum[0] * (mean[at] - running_mean[at])
        running_variance[at] += momentum[0] * (variance[at] * (rows / (rows - 1)) - running_variance[at])
