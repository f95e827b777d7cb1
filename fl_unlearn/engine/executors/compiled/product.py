"""The matrix product, which is nearly all the arithmetic of linear layers and convolutions.

A library first copies its operands into blocks, which at a client's sizes takes about as long as multiplying.
This reads them where they lie, through tables of offsets, so a convolution needs no copy of its patches.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fl_unlearn.engine.executors.compiled.machine import Indices, Numbers
from fl_unlearn.engine.executors.compiled.simd import REGISTERS, call_intrinsic, splat, vector_of

_ROWS = 6
_VECTORS = 4 if REGISTERS == 32 else 2
"""A tile of the result takes three quarters of the registers."""
_DEPTH = 96
"""The rows of `b` that all tiles use before any moves on, so that they stay in the first-level cache."""
_BLOCK = 32 * _ROWS
"""The rows of the result that are finished together, so that they stay in the second-level cache."""


def product(
    a: Numbers, a_rows: Indices, a_columns: Indices, b: Numbers, b_rows: Indices,
    base: Numbers, base_rows: Indices, out: Numbers, out_rows: Indices,
    scale: Numbers, rows: int, depth: int, vectors: int,
) -> None:  # fmt: skip
    """out[m, n] = base[m, n] + scale · Σₖ a[m, k] · b[k, n], for m below `rows` and k below `depth`.

    A table has the offset of each of its operand's rows or columns. n runs along `vectors` registers.
    Rows of `out` may overlap if `base` is `out`.
    """
    strips = -(-vectors // _VECTORS)
    for first in range(0, rows, _BLOCK):
        end, before, before_rows = min(first + _BLOCK, rows), base, base_rows
        for low in range(0, depth, _DEPTH):
            high = min(low + _DEPTH, depth)
            for strip in range(strips):
                left, right = vectors * strip // strips, vectors * (strip + 1) // strips
                for top in range(first, end, _ROWS):
                    operands = (a, a_rows, a_columns, b, b_rows, before, before_rows, out, out_rows, scale)
                    _tile(operands, top, min(_ROWS, end - top), left, right - left, low, high)
            before, before_rows = out, out_rows


@intrinsic
def _tile(_: Any, operands: Any, top: Any, rows: Any, left: Any, vectors: Any, low: Any, high: Any) -> Any:
    """One tile of `product`, for k from `low` to `high`. Each size of tile has code of its own."""
    lanes = vector_of(operands[0].dtype).lanes

    def code(_: Any, builder: ir.IRBuilder, __: Any, given: list[ir.Value]) -> None:
        pointers, (top, rows, left, vectors, low, high) = cgutils.unpack_tuple(builder, given[0]), given[1:]
        for height in range(1, _ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, rows.type(height))):
                for width in range(1, _VECTORS + 1):
                    with builder.if_then(builder.icmp_signed("==", vectors, vectors.type(width))):
                        places = [builder.add(top, top.type(row)) for row in range(height)]
                        _emit_tile(builder, pointers, places, left, width, low, high, lanes)

    return types.void(operands, *[types.int64] * 6), code


def _emit_tile(
    builder: ir.IRBuilder, pointers: list[ir.Value], rows: list[ir.Value], left: ir.Value, width: int,
    low: ir.Value, high: ir.Value, lanes: int,
) -> None:  # fmt: skip
    a, a_rows, a_columns, b, b_rows, base, base_rows, out, out_rows, scale = pointers
    vector = ir.VectorType(a.type.pointee, lanes)

    def looked_up(numbers: ir.Value, table: ir.Value, at: ir.Value) -> ir.Value:
        return builder.gep(numbers, [builder.load(builder.gep(table, [at]))])

    def registers(numbers: ir.Value, table: ir.Value, at: ir.Value) -> list[ir.Value]:
        row = builder.bitcast(looked_up(numbers, table, at), vector.as_pointer())
        return [builder.gep(builder.gep(row, [left]), [left.type(column)]) for column in range(width)]

    def multiply_add(x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
        return call_intrinsic(builder, "fmuladd", x, y, total)

    totals = [[cgutils.alloca_once_value(builder, vector(None)) for _ in range(width)] for _ in rows]
    starts = [looked_up(a, a_rows, row) for row in rows]
    with cgutils.for_range(builder, high, start=low) as loop:
        of_b = [builder.load(address) for address in registers(b, b_rows, loop.index)]
        for start, own in zip(starts, totals, strict=True):
            of_a = splat(builder, builder.load(looked_up(start, a_columns, loop.index)), lanes)
            for total, factor in zip(own, of_b, strict=True):
                builder.store(multiply_add(of_a, factor, builder.load(total)), total)
    factor = splat(builder, builder.load(scale), lanes)
    for row, own in zip(rows, totals, strict=True):
        sources, targets = registers(base, base_rows, row), registers(out, out_rows, row)
        for total, source, target in zip(own, sources, targets, strict=True):
            builder.store(multiply_add(factor, builder.load(total), builder.load(source)), target)
