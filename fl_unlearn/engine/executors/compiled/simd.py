"""Vector registers for Numba, which by itself vectorises only long loops.

A `Vector` has arithmetic and comparisons, with another or with a number. Its lanes fill one register.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
REGISTERS = 16 if "-avx512f" in _FEATURES else 32


class Vector(types.Type):
    """Numba's type of a register of numbers, or of the truth values that compare them."""

    def __init__(self, dtype: types.Type, lanes: int):
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _Register(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector):
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def vector_of(number: types.Float) -> Vector:
    """The register of such numbers."""
    return Vector(number, 8 * REGISTER_BYTES // number.bitwidth)


def splat(builder: ir.IRBuilder, number: ir.Value, lanes: int) -> ir.Value:
    """The number in every lane."""
    first = builder.insert_element(ir.VectorType(number.type, lanes)(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))


def call_intrinsic(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    """One of LLVM's functions from vectors to a vector."""
    kind = vectors[0].type
    full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    function = builder.module.declare_intrinsic(full_name, fnty=ir.FunctionType(kind, [kind] * len(vectors)))
    return builder.call(function, vectors)


def _as_vectors(context: Any, builder: ir.IRBuilder, like: Vector, kinds: Any, values: Any) -> list[ir.Value]:
    return [
        value if kind == like else splat(builder, context.cast(builder, value, kind, like.dtype), like.lanes)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(function: Callable[..., Any], build: Callable[..., ir.Value], compares: bool = False) -> None:
    @intrinsic
    def lanewise(_: Any, a: Any, b: Any) -> Any:
        like = a if isinstance(a, Vector) else b

        def code(context: Any, builder: ir.IRBuilder, _: Any, given: list[ir.Value]) -> ir.Value:
            return build(builder, *_as_vectors(context, builder, like, (a, b), given))

        return (Vector(types.boolean, like.lanes) if compares else like)(a, b), code

    @overload(function, inline="always", strict=False)
    def _(a: Any, b: Any) -> Any:
        return (lambda a, b: lanewise(a, b)) if Vector in (type(a), type(b)) else None


for _plain, _in_place, _build in (
    (operator.add, operator.iadd, ir.IRBuilder.fadd),
    (operator.sub, operator.isub, ir.IRBuilder.fsub),
    (operator.mul, operator.imul, ir.IRBuilder.fmul),
    (operator.truediv, operator.itruediv, ir.IRBuilder.fdiv),
):
    _define(_plain, _build)
    _define(_in_place, _build)
for _compare, _symbol in ((operator.le, "<="), (operator.eq, "==")):
    _define(_compare, lambda builder, a, b, symbol=_symbol: builder.fcmp_ordered(symbol, a, b), compares=True)


@intrinsic
def where(_: Any, condition: Vector, then: Any, otherwise: Any) -> Any:
    """As `numpy.where`."""
    like = then if isinstance(then, Vector) else otherwise

    def code(context: Any, builder: ir.IRBuilder, _: Any, given: list[ir.Value]) -> ir.Value:
        return builder.select(given[0], *_as_vectors(context, builder, like, (then, otherwise), given[1:]))

    return like(condition, then, otherwise), code


@intrinsic
def filled(_: Any, like: types.CPointer, number: Any) -> Any:
    """A vector such as `like` points to, with the number in every lane."""

    def code(context: Any, builder: ir.IRBuilder, _: Any, given: list[ir.Value]) -> ir.Value:
        return _as_vectors(context, builder, like.dtype, [number], given[1:])[0]

    return like.dtype(like, number), code


@intrinsic
def sqrt(_: Any, x: Vector) -> Any:
    """Of each lane."""

    return x(x), lambda _, builder, __, given: call_intrinsic(builder, "sqrt", *given)


@intrinsic
def numbers(_: Any, vectors: types.CPointer) -> Any:
    """The same memory, number by number."""
    kind = types.CPointer(vectors.dtype.dtype)
    return kind(vectors), lambda context, builder, _, given: builder.bitcast(
        given[0], context.get_value_type(kind)
    )


@intrinsic
def lanes_of(_: Any, x: types.CPointer) -> Any:
    """How many of the numbers fill a register."""
    return types.int64(x), lambda *_: ir.IntType(64)(vector_of(x.dtype).lanes)


def _register_at(builder: ir.IRBuilder, x: ir.Value, at: ir.Value, lanes: int) -> ir.Value:
    return builder.bitcast(builder.gep(x, [at]), ir.VectorType(x.type.pointee, lanes).as_pointer())


@intrinsic
def load(_: Any, x: types.CPointer, at: Any) -> Any:
    """The vector that starts at any number."""
    vector = vector_of(x.dtype)
    return vector(x, types.int64), lambda _, builder, __, given: builder.load(
        _register_at(builder, given[0], given[1], vector.lanes), align=1
    )


@intrinsic
def store(_: Any, x: types.CPointer, at: Any, vector: Vector) -> Any:
    """The reverse of `load`."""

    def code(_: Any, builder: ir.IRBuilder, __: Any, given: list[ir.Value]) -> None:
        builder.store(given[2], _register_at(builder, given[0], given[1], vector.lanes), align=1)

    return types.void(x, types.int64, vector), code


@intrinsic
def transpose_block(_: Any, x: Any, x_rows: Any, top: Any, out: Any, out_rows: Any, left: Any) -> Any:
    """The square of one register's side at (`top`, `left`) in `x` goes to (`left`, `top`) in `out`."""
    lanes = vector_of(x.dtype).lanes

    def block(builder: ir.IRBuilder, x: ir.Value, table: ir.Value, row: ir.Value, column: ir.Value) -> Any:
        offsets = (builder.load(builder.gep(builder.gep(table, [row]), [row.type(n)])) for n in range(lanes))
        return (_register_at(builder, x, builder.add(offset, column), lanes) for offset in offsets)

    def code(_: Any, builder: ir.IRBuilder, __: Any, given: list[ir.Value]) -> None:
        (x, x_rows, top, out, out_rows, left), half = given, lanes // 2
        order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
        masks = [ir.VectorType(ir.IntType(32), lanes)(own) for own in (order[:lanes], order[lanes:])]
        rows = [builder.load(address) for address in block(builder, x, x_rows, top, left)]
        for _ in range(half.bit_length()):  # interleaving the halves log₂(lanes) times transposes
            rows = [
                builder.shuffle_vector(rows[n], rows[n + half], own) for n in range(half) for own in masks
            ]
        for row, address in zip(rows, block(builder, out, out_rows, left, top), strict=True):
            builder.store(row, address)

    return types.void(x, x_rows, types.int64, out, out_rows, types.int64), code
