"""A convolution's backward pass over only the outputs that won their pooling window and passed their ReLU.

Each sample and filter has a list of entries: a gradient, and where its patch starts. `ends` has the end of
each list. Entries are taken four at a time, so zeros fill a list up to a multiple of that.
"""

from fl_unlearn.engine.executors.compiled.machine import Indices, Numbers, Table, Vectors
from fl_unlearn.engine.executors.compiled.program import Address, Argument, PerSample, Program
from fl_unlearn.engine.executors.compiled.simd import load, store


def listed(
    program: Program, grad: Address, winners: Address, windows: Table, filters: int, size: int
) -> tuple[Argument, ...]:
    """Lists the entries of samples that are `size` apart. Returns the last arguments of both gradients."""
    lists, (places, taps) = program.batch * filters, windows.shape
    most = lists * (places + 3)
    values, starts, ends = program.allocate(most), program.indices(most), program.indices(lists)
    entries = values, starts, ends, PerSample(1), filters
    program.call(list_entries, grad, winners, windows, places, taps, program.padded(filters), size, *entries)
    return entries


def list_entries(
    grad: Numbers, winners: Numbers, windows: Indices, places: int, taps: int, width: int, size: int,
    values: Numbers, starts: Indices, ends: Indices, batch: int, filters: int,
) -> None:  # fmt: skip
    count = 0
    for sample in range(batch):
        for own in range(filters):
            for place in range(places):  # a zero is overwritten, which needs no branch
                at = (sample * places + place) * width + own
                values[count] = value = grad[at]
                starts[count] = sample * size + windows[place * taps + int(winners[at])]
                count += value != 0
            for at in range(count, count + 3):
                values[at], starts[at] = 0, sample * size
            ends[sample * filters + own] = count = count + -count % 4


def weight_gradient(
    x: Numbers, flipped: Vectors, patch: Indices, vectors: int,
    values: Numbers, starts: Indices, ends: Indices, batch: int, filters: int,
) -> None:  # fmt: skip
    """Adds to `flipped` [filters, vectors]. `patch` has the offset of each of those registers in a patch."""
    first = 0
    for number in range(batch * filters):
        row = number % filters * vectors
        for at in range(first, ends[number], 4):
            a, b, c, d = values[at], values[at + 1], values[at + 2], values[at + 3]
            i, j, k, m = starts[at], starts[at + 1], starts[at + 2], starts[at + 3]
            for column in range(vectors):
                shift = patch[column]
                half = a * load(x, i + shift) + b * load(x, j + shift)
                flipped[row + column] += half + (c * load(x, k + shift) + d * load(x, m + shift))
        first = ends[number]


def input_gradient(
    flipped: Vectors, out: Numbers, patch: Indices, vectors: int,
    values: Numbers, starts: Indices, ends: Indices, batch: int, filters: int,
) -> None:  # fmt: skip
    """Adds to `out`."""
    first = 0
    for number in range(batch * filters):
        row = number % filters * vectors
        for entry in range(first, ends[number]):
            value, start = values[entry], starts[entry]
            for column in range(vectors if value else 0):
                at = start + patch[column]
                store(out, at, load(out, at) + value * flipped[row + column])
        first = ends[number]
