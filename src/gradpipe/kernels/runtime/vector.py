"""A vector of 16 floats for Numba, which LLVM maps to the processor's own registers.

With explicit vectors every width runs at full speed, and sums keep one order on every machine.
Loads and stores take a byte address and the number of floats left in the row; lanes past the end
read as zero and are not written.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from .machine import I32, Builder, Value, call_llvm, instruction, pointer_to

LANES = 16
GOLDEN = 0x61C88647  # Its multiples spread evenly over 32 bits.
Vector = Any  # Only the compiler knows it.

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(I32, LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
_LANE_NUMBERS = ir.Constant(_INTS, list(range(LANES)))


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR = _Vector()


def _spread(builder: Builder, scalar: Value) -> Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(_INTS, None))


def _ints(value: int) -> Value:
    return ir.Constant(_INTS, [value] * LANES)


def _floats(value: float) -> Value:
    return ir.Constant(_FLOATS, [value] * LANES)


def _by_count(builder: Builder, count: Value, access: Callable[[int], None]) -> None:
    """Emit ``access(size)`` for each size, and run the one for ``count``.

    One masked access would do, but is slow when its unused lanes overlap a recent store or reach
    into the next cache line.
    """
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (full, partial):
        with full:
            access(LANES)
        with partial:
            end = builder.append_basic_block()
            switch = builder.switch(count, end)
            for size in range(1, LANES):
                builder.position_at_end(builder.append_basic_block())
                switch.add_case(size, builder.block)
                access(size)
                builder.branch(end)
            builder.position_at_end(end)


def _resized(builder: Builder, value: Value, size: int) -> Value:
    """Return the first ``size`` lanes, with zeros for those that ``value`` lacks."""
    lanes = [min(lane, value.type.count) for lane in range(size)]
    order = ir.Constant(ir.VectorType(I32, size), lanes)
    return builder.shuffle_vector(value, ir.Constant(value.type, None), order)


def _pointer(builder: Builder, address: Value, kind: Value, size: int = LANES) -> Value:
    return pointer_to(builder, address, ir.VectorType(kind.element, size).as_pointer())


def _load(builder: Builder, address: Value, count: Value, kind: Value) -> Value:
    result = cgutils.alloca_once_value(builder, ir.Constant(kind, None))

    def access(size: int) -> None:
        part = builder.load(_pointer(builder, address, kind, size), align=4)
        builder.store(_resized(builder, part, LANES), result)

    _by_count(builder, count, access)
    return builder.load(result)


def _store(builder: Builder, address: Value, count: Value, value: Value) -> None:
    def access(size: int) -> None:
        pointer = _pointer(builder, address, value.type, size)
        builder.store(_resized(builder, value, size), pointer, align=4)

    _by_count(builder, count, access)


@instruction(_VECTOR(types.int64, types.int64))
def load(builder: Builder, address: Value, count: Value) -> Value:
    return _load(builder, address, count, _FLOATS)


store = instruction(types.void(types.int64, types.int64, _VECTOR))(_store)


@instruction(_VECTOR(types.int64, types.int64))
def load_half(builder: Builder, address: Value, count: Value) -> Value:
    """Load bfloat16 values, each of which is the upper half of a float32."""
    bits = builder.zext(_load(builder, address, count, _HALVES), _INTS)
    return builder.bitcast(builder.shl(bits, _ints(16)), _FLOATS)


@instruction(types.void(types.int64, types.int64, _VECTOR))
def store_half(builder: Builder, address: Value, count: Value, value: Value) -> None:
    """Store values as bfloat16. Round them first, by `nearest` or `at_random`."""
    bits = builder.lshr(builder.bitcast(value, _INTS), _ints(16))
    _store(builder, address, count, builder.trunc(bits, _HALVES))


def _rounded(builder: Builder, value: Value, carry: Value) -> Value:
    bits = builder.and_(builder.add(builder.bitcast(value, _INTS), carry), _ints(-(2**16)))
    is_nan = builder.fcmp_unordered("uno", value, value)  # A carry could make a number of it.
    return builder.bitcast(builder.select(is_nan, _ints(0x7FC00000), bits), _FLOATS)


@instruction(_VECTOR(_VECTOR))
def nearest(builder: Builder, value: Value) -> Value:
    """Round to the nearest bfloat16, and in a tie to the even one."""
    odd = builder.and_(builder.lshr(builder.bitcast(value, _INTS), _ints(16)), _ints(1))
    return _rounded(builder, value, builder.add(odd, _ints(0x7FFF)))


@instruction(_VECTOR(_VECTOR, types.int64, types.int64))
def at_random(builder: Builder, value: Value, key: Value, column: Value) -> Value:
    """Round to one of the two nearest bfloat16, so that the mean over all keys is the value."""
    columns = builder.add(_LANE_NUMBERS, _spread(builder, builder.trunc(column, I32)))
    start = _spread(builder, builder.trunc(key, I32))
    noise = builder.xor(builder.mul(columns, _ints(GOLDEN)), start)
    return _rounded(builder, value, builder.lshr(noise, _ints(16)))


@instruction(types.void(types.int64, _VECTOR))
def stream(builder: Builder, address: Value, value: Value) -> None:
    """Store a whole, aligned vector past the cache. `fence` must follow."""
    stored = builder.store(value, _pointer(builder, address, _FLOATS), align=64)
    stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@instruction(types.void())
def fence(builder: Builder) -> None:
    builder.fence("seq_cst")


@instruction(_VECTOR(types.float32))
def splat(builder: Builder, value: Value) -> Value:
    return _spread(builder, value)


@instruction(_VECTOR(_VECTOR, types.boolean))
def keep(builder: Builder, value: Value, condition: Value) -> Value:
    """Return ``value`` if ``condition`` holds, or else zeros, without a branch."""
    mask = _spread(builder, builder.sext(condition, I32))
    return builder.bitcast(builder.and_(builder.bitcast(value, _INTS), mask), _FLOATS)


@instruction(_VECTOR(_VECTOR))
def sqrt(builder: Builder, value: Value) -> Value:
    return call_llvm(builder, "llvm.sqrt.v16f32", _FLOATS, value)


@instruction(_VECTOR(_VECTOR, _VECTOR))
def maximum(builder: Builder, a: Value, b: Value) -> Value:
    """Return the larger of each pair, and ``b`` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@instruction(_VECTOR(_VECTOR, _VECTOR))
def copysign(builder: Builder, size: Value, sign: Value) -> Value:
    return call_llvm(builder, "llvm.copysign.v16f32", _FLOATS, size, sign)


@instruction(types.float32(_VECTOR))
def total(builder: Builder, value: Value) -> Value:
    """Sum the lanes, by adding halves."""
    for half in (8, 4, 2, 1):
        swapped = ir.Constant(_INTS, [lane ^ half for lane in range(LANES)])
        value = builder.fadd(value, builder.shuffle_vector(value, value, swapped))
    return builder.extract_element(value, I32(0))


@instruction(_VECTOR(_VECTOR))
def exponent(builder: Builder, value: Value) -> Value:
    """Return ``e`` of a positive ``value = m * 2**e``, with ``m`` in [1, 2)."""
    biased = builder.lshr(builder.bitcast(value, _INTS), _ints(23))
    return builder.sitofp(builder.sub(biased, _ints(127)), _FLOATS)


@instruction(_VECTOR(_VECTOR))
def mantissa(builder: Builder, value: Value) -> Value:
    """Return ``m`` of a positive ``value = m * 2**e``, with ``m`` in [1, 2)."""
    fraction = builder.and_(builder.bitcast(value, _INTS), _ints(0x007FFFFF))
    return builder.bitcast(builder.or_(fraction, _ints(0x3F800000)), _FLOATS)


@instruction(_VECTOR(types.int64, types.int64))
def uniform(builder: Builder, key: Value, column: Value) -> Value:
    """Return numbers in (-1, 1), never 0, that depend only on ``key`` and each lane's column."""
    bits = builder.add(_LANE_NUMBERS, _spread(builder, builder.trunc(column, I32)))
    bits = builder.mul(bits, _ints(GOLDEN))
    for word in (key, builder.lshr(key, key.type(32))):
        bits = builder.xor(bits, _spread(builder, builder.trunc(word, I32)))
        for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
            bits = builder.mul(
                builder.xor(bits, builder.lshr(bits, _ints(shift))), _ints(multiplier)
            )
    odd = builder.or_(builder.ashr(bits, _ints(7)), _ints(1))
    return builder.fmul(builder.sitofp(odd, _FLOATS), _floats(2.0**-24))


def _define_operator(function: Callable[..., Any], operation: str) -> None:
    """Arithmetic between two vectors, or a vector and a number, which is rounded to float32."""

    @type_callable(function)
    def _type(context: Any) -> Value:
        def typer(a: Value, b: Value) -> Value:
            allowed = all(isinstance(side, _Vector | types.Number) for side in (a, b))
            return _VECTOR if allowed and _VECTOR in (a, b) else None

        return typer

    @lower_builtin(function, _Vector, _Vector)
    @lower_builtin(function, _Vector, types.Number)
    @lower_builtin(function, types.Number, _Vector)
    def _lower(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        sides = [
            value
            if kind == _VECTOR
            else _spread(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(arguments, signature.args, strict=True)
        ]
        return getattr(builder, operation)(*sides)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
