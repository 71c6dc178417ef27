"""Vectors and pointers for kernels. LLVM lowers them to AVX-512, AVX2 or NEON; the bits agree.

Vectors take + - * / lane by lane. Pointers take [index] and + offset, both counted in elements.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from . import codegen as g
from .codegen import LANES, VEC, Builder, PointerType, Value

Vec: TypeAlias = Any
Ptr: TypeAlias = Any


def _define_operator(function: Any, instruction: str) -> None:
    @type_callable(function)
    def _typing(context: Any) -> Any:
        def result(x: Any, y: Any) -> Any:
            offset = isinstance(x, PointerType) and isinstance(y, types.Integer)
            return x if x == y == VEC or (offset and instruction == "fadd") else None

        return result

    lower_builtin(function, VEC, VEC)(lambda _, b, sig, args: getattr(b, instruction)(*args))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)


@lower_builtin(operator.add, PointerType, types.Integer)
def _offset(context: Any, b: Builder, sig: Any, args: Any) -> Value:
    return b.gep(args[0], [context.cast(b, args[1], sig.args[1], types.int64)])


def plain(emit: Callable[..., Value]) -> Callable[..., Value]:
    """Adapt `emit(builder, *arguments)` to the form that Numba calls."""
    return lambda context, b, sig, args: emit(b, *args)


def _cast_to(stored: str) -> Any:
    target = PointerType(stored)

    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        def emit(context: Any, b: Builder, sig: Any, args: Any) -> Value:
            convert = b.bitcast if isinstance(address, PointerType) else b.inttoptr
            return convert(args[0], context.get_value_type(target))

        return target(address), emit

    return cast


as_float32, as_bfloat16 = _cast_to("float32"), _cast_to("bfloat16")
as_uint16, as_int32, as_int64 = _cast_to("uint16"), _cast_to("int32"), _cast_to("int64")


@intrinsic
def cast_like(typing: Any, pointer: Any, model: Any) -> Any:
    return model(pointer, model), plain(lambda b, x, y: b.bitcast(x, y.type))


def _points_to(stored: str) -> Any:
    @intrinsic
    def test(typing: Any, pointer: Any) -> Any:
        return types.boolean(pointer), plain(lambda b, _: ir.IntType(1)(pointer.stored == stored))

    return test


is_bfloat16, is_int8 = _points_to("bfloat16"), _points_to("int8")


@intrinsic
def load(typing: Any, pointer: Any) -> Any:
    return VEC(pointer), lambda context, b, sig, args: g.widen(context, b, args[0], pointer.stored)


@intrinsic
def store(typing: Any, pointer: Any, x: Any) -> Any:
    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        x = args[1]
        if pointer.stored == "float16":
            x = g.to_halves(context, b, x)
        elif pointer.stored == "int8":  # adding 1.5 * 2**23 leaves the nearest integer's low bits
            x = b.bitcast(b.fadd(x, g.floats(12582912.0)), g.WORDS)
            x = b.trunc(x, ir.VectorType(g.I8, LANES))
        g.write(b, args[0], x)

    return types.void(pointer, VEC), emit


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    return types.void(pointer), plain(g.prefetch)


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    return VEC(types.float32), plain(g.splat)


@intrinsic
def fma(typing: Any, x: Any, y: Any, z: Any) -> Any:
    return VEC(VEC, VEC, VEC), plain(g.fma)


@intrinsic
def sqrt(typing: Any, x: Any) -> Any:
    return VEC(VEC), plain(lambda b, x: g.call(b, "llvm.sqrt.v16f32", g.FLOATS, x))


@intrinsic
def sign(typing: Any, x: Any) -> Any:
    """1 or -1 in each lane. A zero or a NaN stays."""

    def emit(b: Builder, x: Value) -> Value:
        x = b.select(b.fcmp_ordered(">", x, g.floats(0.0)), g.floats(1.0), x)
        return b.select(b.fcmp_ordered("<", x, g.floats(0.0)), g.floats(-1.0), x)

    return VEC(VEC), plain(emit)


@intrinsic
def maximum(typing: Any, x: Any, y: Any) -> Any:
    """The larger in each lane; `y` where either is NaN."""
    return VEC(VEC, VEC), plain(g.larger)


@intrinsic
def minimum(typing: Any, x: Any, y: Any) -> Any:
    return VEC(VEC, VEC), plain(g.smaller)


@intrinsic
def first(typing: Any, x: Any, count: Any, filler: Any) -> Any:
    """The first `count` lanes of x, and `filler` in the others."""

    def emit(b: Builder, x: Value, count: Value, filler: Value) -> Value:
        keep = b.icmp_signed("<", g.lanes(0, LANES), g.splat(b, count))
        return b.select(keep, x, g.splat(b, filler))

    return VEC(VEC, types.int32, types.float32), plain(emit)


@intrinsic
def any_above(typing: Any, x: Any, y: Any) -> Any:
    def emit(b: Builder, x: Value, y: Value) -> Value:
        return b.icmp_unsigned("!=", b.bitcast(b.fcmp_ordered(">", x, y), g.I16), g.I16(0))

    return types.boolean(VEC, VEC), plain(emit)


def _fold(combine: Callable[..., Value]) -> Any:
    def emit(b: Builder, x: Value) -> Value:
        for width in (8, 4, 2, 1):  # one fixed tree, whatever the hardware's width
            x = combine(b, *(b.shuffle_vector(x, x, g.lanes(i, width)) for i in (0, width)))
        return b.extract_element(x, g.I32(0))

    return intrinsic(lambda typing, x: (types.float32(VEC), plain(emit)))


lane_sum = _fold(ir.IRBuilder.fadd)
lane_max = _fold(g.larger)


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    """exp from multiply-adds alone, so no libm can change it. Zero below -87, capped at 88."""

    def emit(b: Builder, x: Value) -> Value:
        vanishes = b.fcmp_ordered("<", x, g.floats(-87.0))
        x = g.larger(b, g.floats(-87.0), g.smaller(b, g.floats(88.0), x))
        # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
        shifted = g.fma(b, x, g.floats(1.4426950408889634), g.floats(12582912.0 + 127))
        n = b.fsub(shifted, g.floats(12582912.0 + 127))
        r = g.fma(b, n, g.floats(2.12194440e-4), g.fma(b, n, g.floats(-0.693359375), x))
        series = g.floats(1 / 5040)
        for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
            series = g.fma(b, series, r, g.floats(coefficient))
        power = b.bitcast(b.shl(b.bitcast(shifted, g.WORDS), g.words(23)), g.FLOATS)
        return b.select(vanishes, g.floats(0.0), b.fmul(series, power))

    return VEC(VEC), plain(emit)
