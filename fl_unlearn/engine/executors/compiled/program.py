"""A client's local training as a list of calls to kernels, and the memory that they use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from fl_unlearn.engine.executors.compiled.machine import MOST_ARGUMENTS, Kernel, Table, Variable, compiled
from fl_unlearn.engine.executors.compiled.simd import REGISTER_BYTES

Part = Literal["begin", "step", "end"]


@dataclass(frozen=True)
class Address:
    """So many numbers after the address that a variable holds."""

    base: Variable
    offset: int = 0

    def __add__(self, numbers: int) -> "Address":
        return Address(self.base, self.offset + numbers)


@dataclass(frozen=True)
class PerSample:
    """A count that is multiplied by the size of the step's batch."""

    count: int


Argument = int | Address | PerSample | Variable | Table | Sequence[float]
"""A kernel gets a table as `Indices`, and floats as `Numbers`."""


@dataclass(frozen=True)
class Value:
    """An operation's result for a batch. Its gradient is laid out as it is."""

    address: Address
    offsets: Table
    """Where each of a sample's numbers is. It has the sample's shape."""
    size: int
    """From one sample to the next. It is whole registers, with zeros where `offsets` has gaps."""
    needs_gradient: bool


class Program:
    """Collects calls, and hands out memory, which is zero before the first."""

    def __init__(self, dtype: torch.dtype, batch: int):
        self.dtype, self.batch, self.lanes = dtype, batch, REGISTER_BYTES // dtype.itemsize
        self.sizes = {Variable.SCRATCH: 0, Variable.WEIGHTS: 0}
        self._calls: dict[Part, list[list[tuple[int, int, int]]]] = {"begin": [], "step": [], "end": []}
        self._constants: list[Any] = []  # the calls hold their addresses

    def padded(self, count: int) -> int:
        """The count, rounded up to whole registers."""
        return count + -count % self.lanes

    def allocate(self, count: int, base: Variable = Variable.SCRATCH) -> Address:
        address = Address(base, self.sizes[base])
        self.sizes[base] += self.padded(count)
        return address

    def indices(self, count: int) -> Address:
        """Room for so many `Indices`."""
        return self.allocate(count * 8 // self.dtype.itemsize)

    def constant(self, numbers: ArrayLike) -> torch.Tensor:
        """The numbers where a register can load them, followed by zeros up to a whole one."""
        given = torch.as_tensor(numbers, dtype=self.dtype)
        kept = given.new_zeros(self.padded(len(given)))
        kept[: len(given)] = given
        return kept

    def like(self, value: Value) -> Address:
        """Room for another batch of the value's size."""
        return self.allocate(self.batch * value.size)

    def registers(self, value: Value) -> PerSample:
        """The number of registers in a batch of the value."""
        return PerSample(value.size // self.lanes)

    def rows(self, size: int, within: ArrayLike = 0) -> Table:
        """The offsets `within` a sample, for one sample of this size after another."""
        return (size * np.arange(self.batch)[:, None] + np.ravel(within)).ravel()

    def call(self, kernel: Kernel, *arguments: Argument, part: Part = "step") -> None:
        assert len(arguments) == kernel.__code__.co_argcount
        given = [compiled(kernel, self.dtype).address, *arguments, *[0] * (MOST_ARGUMENTS - len(arguments))]
        self._calls[part].append([self._encoded(argument) for argument in given])

    def code(self) -> tuple[Table, slice]:
        """All calls as `machine.train` takes them, and those of a step."""
        begin, step, end = self._calls.values()
        return np.array(begin + step + end, dtype=np.int64), slice(len(begin), len(begin) + len(step))

    def _encoded(self, argument: Argument) -> tuple[int, int, int]:
        match argument:
            case Variable():
                return 0, 1, argument
            case int():
                return argument, 0, 0
            case PerSample():
                return 0, argument.count, Variable.BATCH
            case Address():
                return argument.offset * self.dtype.itemsize, 1, argument.base
        if isinstance(argument, np.ndarray):
            self._constants.append(table := np.ascontiguousarray(argument, dtype=np.int64))
            return table.ctypes.data, 0, 0
        self._constants.append(numbers := self.constant(argument))
        return numbers.data_ptr(), 0, 0
