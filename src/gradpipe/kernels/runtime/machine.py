"""What Numba lacks for working with addresses: views, records, atomics and indirect calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import make_array, populate_array
from numpy import ndarray

from .jit import inline, kernel

Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Instruction = Callable[..., Any]

I32 = ir.IntType(32)
I64 = ir.IntType(64)


def instruction(signature: Any) -> Callable[[Instruction], Instruction]:
    """Make ``emit(builder, *arguments)`` callable from kernels."""

    def define(emit: Instruction) -> Instruction:
        typed = signature, lambda context, builder, _, values: emit(builder, *values)
        typers: list[Instruction] = [
            lambda context: typed,
            lambda context, a: typed,
            lambda context, a, b: typed,
            lambda context, a, b, c: typed,
        ]
        return intrinsic(typers[len(signature.args)])

    return define


def call_llvm(builder: Builder, name: str, result: Value, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pointer_to(builder: Builder, address: Value, kind: Value) -> Value:
    """Turn an address into a pointer, and tell LLVM that it may be an offset from null.

    Numba inlines a helper after LLVM has split its addresses into a pointer and an offset. On Arm,
    it takes ``4 * j`` for the pointer in ``record + 4 * j``. Where ``j`` is then known to be 0, the
    access would count as one through null, and the code around it would be dropped.
    """
    set.add(builder.function.attributes, "null_pointer_is_valid")  # llvmlite does not list it.
    return builder.inttoptr(address, kind)


def record_view(layout: list[tuple[str, type]]) -> Instruction:
    """Make a function that turns an address into a record, whose fields a kernel can set."""

    @intrinsic
    def view(context: object, address: object) -> object:
        def emit(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            return pointer_to(builder, values[0], context.get_value_type(signature.return_type))

        return numba.from_dtype(np.dtype(layout, align=True))(types.int64), emit

    return view


def _array_view(element: object, *width: int) -> Instruction:
    @intrinsic
    def view(context: object, address: object, length: object) -> object:
        def emit(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            array = make_array(signature.return_type)(context, builder)
            size = context.get_abi_sizeof(context.get_data_type(element))
            data = pointer_to(builder, values[0], array.data.type)
            strides = [I64(size * count) for count in (*width, 1)]
            populate_array(array, data, [values[1], *map(I64, width)], strides, I64(size), None)
            return array._getvalue()

        return types.Array(element, 1 + len(width), "C")(types.int64, types.int64), emit

    return view


# Each is a function from an address and a length to an array.
uint8s, int32s, int64s = map(_array_view, (types.uint8, types.int32, types.int64))
uint32s, float32s, float64s = map(_array_view, (types.uint32, types.float32, types.float64))
uint16s = _array_view(types.uint16)
pairs = _array_view(types.int64, 2)


def _loader(bits: int) -> Instruction:
    @instruction(types.int64(types.int64))
    def emit(builder: Builder, address: Value) -> Value:
        pointer = pointer_to(builder, address, ir.IntType(bits).as_pointer())
        return builder.zext(builder.load(pointer, align=1), I64)

    return emit


# The unsigned number at any address, aligned or not.
load8, load32, load64 = map(_loader, (8, 32, 64))


@instruction(types.void(types.int64, types.int64))
def store64(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, pointer_to(builder, address, I64.as_pointer()), align=1)


def stack_words(count: int) -> Instruction:
    """Make a function that reserves ``count`` int64 on its caller's stack and gives the address."""

    @instruction(types.int64())
    def emit(builder: Builder) -> Value:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(I64, count)), I64)

    return emit


@inline
def address(array: ndarray) -> np.int64:
    return np.int64(array.ctypes.data)


@kernel
def address_of(array: ndarray) -> int:
    """Return an array's address to Python, at a fifth of the cost of ``array.ctypes.data``."""
    return address(array)


def _prefetcher(locality: int) -> Instruction:
    @instruction(types.void(types.int64))
    def emit(builder: Builder, address: Value) -> None:
        pointer = pointer_to(builder, address, cgutils.voidptr_t)
        call_llvm(
            builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1)
        )

    return emit


# Start fetching a cache line; any address is safe. What is read once should push nothing else out.
prefetch = _prefetcher(3)
prefetch_once = _prefetcher(0)


@instruction(types.int64(types.int64, types.int64))
def atomic_add(builder: Builder, address: Value, amount: Value) -> Value:
    """Add to the int64 at an address, and return what it held."""
    return builder.atomic_rmw(
        "add", pointer_to(builder, address, I64.as_pointer()), amount, "seq_cst"
    )


@instruction(types.int64(types.int64, types.int64))
def matches(builder: Builder, address: Value, key: Value) -> Value:
    """Return a bit for each of the eight int64 at an aligned address that equals ``key``."""
    eight = ir.VectorType(I64, 8)
    held = builder.load(pointer_to(builder, address, eight.as_pointer()), align=64)
    first = builder.insert_element(ir.Constant(eight, None), key, I32(0))
    keys = builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, 8), None))
    return builder.zext(builder.bitcast(builder.icmp_signed("==", held, keys), ir.IntType(8)), I64)


@instruction(types.int64(types.int64))
def lowest_bit(builder: Builder, bits: Value) -> Value:
    return builder.cttz(bits, ir.IntType(1)(0))


@intrinsic
def call(context: object, function: object, arguments: Any) -> object:
    """Call the C function at an address with a tuple of integers, and return its ``int``."""

    def emit(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        integers = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        pointer = ir.FunctionType(I32, [I64] * len(integers)).as_pointer()
        return builder.call(pointer_to(builder, values[0], pointer), integers)

    return types.int32(types.int64, arguments), emit
