"""Compiles kernels, and runs lists of calls to them on torch's threads, with no Python in between.

A kernel is a function that returns nothing. It takes integers and pointers, as its annotations say, and
checks no bounds. Each is compiled when a program first needs it, and kept on disk for later processes.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from functools import cache
from typing import Any, NewType

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import cfunc, njit, prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from fl_unlearn.engine.executors.compiled.simd import vector_of

Kernel = Callable[..., None]
Table = NDArray[np.int64]

Numbers = NewType("Numbers", np.ndarray[Any, Any])
Vectors = NewType("Vectors", np.ndarray[Any, Any])
"""The same numbers a register at a time, and so indexed and counted in registers."""
Indices = NewType("Indices", np.ndarray[Any, Any])
Bytes = NewType("Bytes", np.ndarray[Any, Any])

MOST_ARGUMENTS = 16
IS_ENABLED = not numba.config.DISABLE_JIT


class Variable(IntEnum):
    """What the arguments of a call may depend on. All but the first two are addresses."""

    BATCH = 0
    """The number of samples in this step."""
    STEP = auto()
    """Its number, from 1."""
    SCRATCH = auto()
    """The thread's own memory."""
    WEIGHTS = auto()
    """The client's weights, which end as its update."""
    START = auto()
    TOTAL = auto()
    """The sum to which the client adds its update, times its share."""
    SHARE = auto()
    CORRECTION = auto()
    INPUTS = auto()
    DECODING = auto()
    """The scale and the shift of each input, if they are stored as bytes, and otherwise 0."""
    ROWS = auto()
    """This step's rows of the inputs. Those of the next step follow."""
    LABELS = auto()
    SIZES = auto()
    """The size of this batch and of each later one, and then 0."""


def _kept(compiler: Callable[..., Any], function: Kernel, **options: Any) -> Any:
    try:
        return compiler(cache=True, **options)(function)
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return compiler(**options)(function)


@cache
def compiled(kernel: Kernel, dtype: torch.dtype) -> Any:
    """The kernel as a C function, with an `address`."""
    number = {torch.float32: types.float32, torch.float64: types.float64}[dtype]
    targets = {Numbers: number, Vectors: vector_of(number), Indices: types.int64, Bytes: types.uint8}
    *given, _ = kernel.__annotations__.values()
    signature = types.void(*(types.int64 if kind is int else types.CPointer(targets[kind]) for kind in given))
    return _kept(cfunc, kernel, sig=signature, error_model="numpy")


@intrinsic
def _call(_: Any, code: types.Array, at: Any, variables: types.Array) -> Any:
    """Make one call of `code` [calls, 1 + MOST_ARGUMENTS, 3].

    The kernel's address and each argument are (constant, factor, variable). In C's calling conventions, a
    kernel ignores the arguments beyond its own.
    """

    def build(context: Any, builder: ir.IRBuilder, _: Any, given: list[ir.Value]) -> None:
        word, size = ir.IntType(64), 3 * (1 + MOST_ARGUMENTS)
        calls, known = (
            context.make_array(t)(context, builder, given[i]).data for i, t in ((0, code), (2, variables))
        )
        call = builder.gep(calls, [builder.mul(given[1], word(size))])
        words = [builder.load(builder.gep(call, [word(index)])) for index in range(size)]
        address, *arguments = (
            builder.add(constant, builder.mul(factor, builder.load(builder.gep(known, [variable]))))
            for constant, factor, variable in zip(words[::3], words[1::3], words[2::3], strict=True)
        )
        kernel = ir.FunctionType(ir.VoidType(), [word] * MOST_ARGUMENTS)
        builder.call(builder.inttoptr(address, kernel.as_pointer()), arguments)

    return types.void(code, types.int64, variables), build


@intrinsic
def _read(_: Any, address: Any) -> Any:
    def build(_: Any, builder: ir.IRBuilder, __: Any, given: list[ir.Value]) -> ir.Value:
        return builder.load(builder.inttoptr(given[0], given[0].type.as_pointer()))

    return types.int64(types.int64), build


@intrinsic
def _take_next(_: Any, counter: types.Array) -> Any:
    """`counter[0]`, which then grows by one, atomically."""

    def build(context: Any, builder: ir.IRBuilder, _: Any, given: list[ir.Value]) -> ir.Value:
        data = context.make_array(counter)(context, builder, given[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), build


@njit
def _train_client(code: Table, first: int, last: int, own: Table) -> None:
    for at in range(first):
        _call(code, at, own)
    while _read(own[Variable.SIZES]):
        batch = own[Variable.BATCH] = _read(own[Variable.SIZES])
        own[Variable.STEP] += 1
        for at in range(first, last):
            _call(code, at, own)
        own[Variable.ROWS] += 8 * batch
        own[Variable.LABELS] += 8 * batch
        own[Variable.SIZES] += 8
    for at in range(last, len(code)):
        _call(code, at, own)


def _train_lanes(
    code: Table, first: int, last: int, clients: Table, bounds: Table, scratch: int, taken: Table
) -> None:
    lane = _take_next(taken)
    while lane < len(bounds) - 1:
        for own in clients[bounds[lane] : bounds[lane + 1]]:
            own[Variable.SCRATCH] = scratch
            _train_client(code, first, last, own)
        lane = _take_next(taken)


_on_this_thread = _kept(njit, _train_lanes, nogil=True)


def _train(
    code: Table, first: int, last: int, clients: Table, bounds: Table, scratch: Table, taken: Table
) -> None:
    for thread in prange(len(scratch)):
        _on_this_thread(code, first, last, clients, bounds, scratch[thread], taken)


_on_threads = _kept(njit, _train, parallel=True, nogil=True)


def train(code: Table, step: slice, lanes: Sequence[Table], scratch: torch.Tensor) -> None:
    """Run `code` for each client of each lane [clients, variables], repeating its `step` for each batch.

    Each row of `scratch` gets a thread. Whichever is free takes the next lane, which changes no bits.
    """
    work = code, step.start, step.stop, np.concatenate(lanes), np.cumsum([0, *map(len, lanes)])
    addresses, taken = np.array([own.data_ptr() for own in scratch]), np.zeros(1, np.int64)
    if len(scratch) == 1:  # once OpenMP has started, a forked process cannot train
        _on_this_thread(*work, addresses[0], taken)
        return
    threads = torch.get_num_threads()
    numba.set_num_threads(min(len(scratch), numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # they share OpenMP, which Numba resets when it starts
        torch.set_num_threads(threads)
    _on_threads(*work, addresses, taken)
