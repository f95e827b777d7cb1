"""The kernels that move numbers, and those of activations, the loss and the optimisers."""

import math

from fl_unlearn.data.batches import PADDING
from fl_unlearn.engine.executors.compiled.machine import Bytes, Indices, Numbers, Vectors
from fl_unlearn.engine.executors.compiled.simd import filled, lanes_of, sqrt, transpose_block, where


def read(
    numbers: Numbers, stored: Bytes, stride: int, is_coded: int, decoding: Numbers, rows: Indices,
    out: Numbers, batch: int, features: int, size: int,
) -> None:  # fmt: skip
    """A batch's inputs, each at the start of `size` numbers. Bytes get `TensorSource.decode`'s rounding."""
    for sample in range(batch):
        source, target = rows[sample] * stride, sample * size
        if is_coded:
            for at in range(features):
                out[target + at] = stored[source + at] * decoding[at] + decoding[features + at]
        else:
            for at in range(features):
                out[target + at] = numbers[source + at]


def zero(out: Vectors, count: int) -> None:
    for at in range(count):
        out[at] = filled(out, 0)


def copy(x: Vectors, out: Vectors, count: int) -> None:
    for at in range(count):
        out[at] = x[at]


def move(
    x: Numbers,
    sources: Indices,
    x_size: int,
    out: Numbers,
    targets: Indices,
    size: int,
    rows: int,
    count: int,
) -> None:
    """For each row, `count` numbers from its `sources` to its `targets`."""
    for row in range(rows):
        for at in range(count):
            out[row * size + targets[at]] = x[row * x_size + sources[at]]


def move_vectors(
    x: Vectors,
    sources: Indices,
    x_size: int,
    out: Vectors,
    targets: Indices,
    size: int,
    rows: int,
    count: int,
) -> None:
    """`move`, a register at a time."""
    for row in range(rows):
        for at in range(count):
            out[row * size + targets[at]] = x[row * x_size + sources[at]]


def transpose(x: Numbers, x_rows: Indices, rows: int, out: Numbers, out_rows: Indices, columns: int) -> None:
    """Both sides are whole registers. A table has the offset of each row."""
    for top in range(0, rows, lanes_of(x)):
        for left in range(0, columns, lanes_of(x)):
            transpose_block(x, x_rows, top, out, out_rows, left)


def add(x: Vectors, y: Vectors, out: Vectors, count: int) -> None:
    for at in range(count):
        out[at] = x[at] + y[at]


def finish(weights: Vectors, start: Vectors, share: Numbers, total: Vectors, count: int) -> None:
    """The weights become the update, and a share of that joins the total."""
    for at in range(count):
        weights[at] -= start[at]
        total[at] += share[0] * weights[at]


def multiply(x: Vectors, y: Vectors, out: Vectors, count: int) -> None:
    for at in range(count):
        out[at] = x[at] * y[at]


def gate(x: Vectors, by: Vectors, out: Vectors, count: int) -> None:
    """`x`, or 0 where `by` is not positive: a ReLU, and its gradient. NaN passes."""
    for at in range(count):
        out[at] = where(by[at] <= 0, 0, x[at])


def cross_entropy_backward(
    logits: Numbers, labels: Indices, out: Numbers, batch: int, classes: int, size: int
) -> None:
    """(softmax − one-hot) / the number of samples that count."""
    counted = 0
    for sample in range(batch):
        counted += labels[sample] != PADDING
    for sample in range(batch):
        first, total = sample * size, 0.0
        share, largest = 0 if labels[sample] == PADDING else 1 / counted, logits[first]
        for at in range(first, first + classes):
            largest = max(largest, logits[at])
        for at in range(first, first + classes):
            out[at] = math.exp(logits[at] - largest)
            total += out[at]
        for at in range(first, first + classes):
            out[at] = share * (out[at] / total - (at - first == labels[sample]))


def add_proximal(weight: Vectors, start: Vectors, grad: Vectors, mu: Numbers, count: int) -> None:
    for at in range(count):
        grad[at] += mu[0] * (weight[at] - start[at])


def sgd(weight: Vectors, grad: Vectors, velocity: Vectors, options: Numbers, count: int) -> None:
    """`options` are those of `Sgd`. Without momentum, `velocity` is not used."""
    lr, decay, momentum, nesterov = options[0], options[1], options[2], options[3]
    for at in range(count):
        change = grad[at] + decay * weight[at]
        if momentum:
            velocity[at] = momentum * velocity[at] + change
            change = change + momentum * velocity[at] if nesterov else velocity[at]
        weight[at] -= lr * change


def adam(weight: Vectors, grad: Vectors, moments: Vectors, options: Numbers, count: int, step: int) -> None:
    """`options` are those of `Adam`, but with 1 − β for each β, which loses fewer digits."""
    lr, decay, eps, decoupled = options[0], options[1], options[4], options[5]
    rate, square_rate = options[2], options[3]
    size = lr / -math.expm1(step * math.log1p(-rate))
    unbias = 1 / math.sqrt(-math.expm1(step * math.log1p(-square_rate)))
    for at in range(count):
        change = grad[at] if decoupled else grad[at] + decay * weight[at]
        mean, square = moments[2 * at], moments[2 * at + 1]
        mean += rate * (change - mean)
        square += square_rate * (change * change - square)
        moments[2 * at], moments[2 * at + 1] = mean, square
        kept = weight[at] * (1 - lr * decay) if decoupled else weight[at]
        weight[at] = kept - size * mean / (sqrt(square) * unbias + eps)
