"""Where a client's weights lie while it trains, and the optimiser's step on them."""

from collections.abc import Mapping

import numpy as np

from fl_unlearn.engine.executors.batching.optimizers import BatchedOptimizer, Sgd
from fl_unlearn.engine.executors.compiled import kernels
from fl_unlearn.engine.executors.compiled.machine import Table, Variable
from fl_unlearn.engine.executors.compiled.product import product
from fl_unlearn.engine.executors.compiled.program import Address, Argument, PerSample, Program

_BLOCK = 1 << 13
"""The numbers of a gradient that are stored at once, so that the optimiser finds them in the cache."""

Operand = tuple[Argument, ...]
"""An operand of `product`, and its tables."""


class Weights:
    """Places the named tensors among a client's numbers, and adds the calls that train them."""

    def __init__(
        self,
        program: Program,
        shapes: Mapping[str, tuple[int, ...]],
        optimizers: Mapping[str, BatchedOptimizer],
        proximal: float,
        is_corrected: bool,
    ):
        self.program, self.shapes, self.optimizers = program, shapes, optimizers
        self.proximal, self.is_corrected = proximal, is_corrected
        self.offsets: dict[str, Table] = {}
        """For each placed tensor, where each of its numbers is."""

    def place(self, name: str, offsets: Table | None = None, spare: int = 0) -> Address:
        """Make room for a tensor, with its numbers at these offsets or in order, and `spare` zeros after."""
        offsets = np.arange(np.prod(self.shapes[name])) if offsets is None else offsets
        address = self.program.allocate(self.program.padded(int(offsets.max()) + 1) + spare, Variable.WEIGHTS)
        self.offsets[name] = address.offset + offsets.ravel()
        return address

    def any_trained(self, *names: str | None) -> bool:
        return any(name in self.optimizers for name in names)

    def step_by_product(
        self, name: str, weight: Address, a: Operand, a_rows: Table, b: Operand, depth: PerSample, width: int
    ) -> None:
        """A step of a matrix [a_rows, width] whose gradient is a product. Plain SGD never stores that."""
        program, optimizer = self.program, self.optimizers[name]
        (numbers, columns), rows, vectors = a, width * np.arange(len(a_rows)), width // program.lanes
        if optimizer == Sgd(optimizer.lr, 0, 0, False) and not (self.proximal or self.is_corrected):
            sizes = len(rows), depth, vectors
            program.call(
                product, numbers, a_rows, columns, *b, weight, rows, weight, rows, [-optimizer.lr], *sizes
            )
            return
        height = min(len(rows), 6 * max(1, _BLOCK // (6 * width)))
        grad, zeros = program.allocate(height * width), (program.allocate(width), 0 * rows[:height])
        for top in range(0, len(rows), height):
            own = a_rows[top : top + height]
            program.call(
                product, numbers, own, columns, *b, *zeros, grad, rows[:height], [1], len(own), depth, vectors
            )
            self.step(name, weight + top * width, grad, len(own) * width)

    def step(self, name: str, weight: Address, grad: Address, count: int) -> None:
        """The optimiser's step on `count` numbers of a weight. It may change `grad`."""
        program, optimizer, vectors = self.program, self.optimizers[name], count // self.program.lanes
        if self.proximal:
            start = Address(Variable.START, weight.offset)
            program.call(kernels.add_proximal, weight, start, grad, [self.proximal], vectors)
        if self.is_corrected:
            program.call(kernels.add, grad, Address(Variable.CORRECTION, weight.offset), grad, vectors)
        state = program.allocate(optimizer.slots * count)
        program.call(kernels.zero, state, optimizer.slots * vectors, part="begin")
        options = [optimizer.lr, optimizer.weight_decay]
        if isinstance(optimizer, Sgd):
            program.call(
                kernels.sgd, weight, grad, state, [*options, optimizer.momentum, optimizer.nesterov], vectors
            )
        else:
            options += [*(1 - beta for beta in optimizer.betas), optimizer.eps, optimizer.decoupled]
            program.call(kernels.adam, weight, grad, state, options, vectors, Variable.STEP)
