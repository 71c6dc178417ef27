"""The LLVM types and instruction sequences that the vector intrinsics are made of."""

from collections import abc
from typing import Any, TypeAlias

import xxhash
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

Builder: TypeAlias = Any
Value: TypeAlias = Any

LANES = 16
I8, I16, I32, I64, F32 = (*(ir.IntType(bits) for bits in (8, 16, 32, 64)), ir.FloatType())
FLOATS, WORDS, SHORTS, HALVES = (ir.VectorType(t, LANES) for t in (F32, I32, I16, ir.HalfType()))


class VecType(types.Type):
    """Sixteen float32 lanes on every CPU, so that no result depends on the register width."""

    def __init__(self) -> None:
        super().__init__("Vec")


class PointerType(types.CPointer):
    """A bare pointer.

    If Numba lacks the element type, `stored` says what the integers mean: a 16-bit float, or a byte
    format.
    """

    def __init__(self, stored: str) -> None:
        self.stored = stored
        is_half = stored in ("float16", "bfloat16")
        super().__init__(types.uint16 if is_half else getattr(types, stored, types.uint8))
        self.name = f"{stored}_pointer"

    @property
    def key(self) -> str:
        return self.stored


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VecType) -> None:
        super().__init__(manager, numba_type, FLOATS)


register_model(PointerType)(models.PointerModel)
VEC = VecType()


def has_feature(context: Any, name: str) -> bool:
    triple, _, features = context.codegen().magic_tuple()
    return f"+{name}" in features.split(",") or (name == "neon" and triple[:3] in ("aar", "arm"))


def floats(value: float) -> Value:
    return ir.Constant(FLOATS, [value] * LANES)


def words(value: int) -> Value:
    return ir.Constant(WORDS, [value] * LANES)


def every(kind: Any, value: int) -> Value:
    return ir.Constant(kind, [value] * kind.count)


def lanes(first: int, count: int) -> Value:
    return ir.Constant(ir.VectorType(I32, count), list(range(first, first + count)))


def splat(b: Builder, scalar: Value, count: int = LANES) -> Value:
    one = b.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, I32(0))
    return b.shuffle_vector(one, one, ir.VectorType(I32, count)(None))


def call(b: Builder, name: str, returns: Any, *args: Value) -> Value:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, "llvm.fma.v16f32", FLOATS, x, y, z)


def larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def smaller(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


def read(b: Builder, pointer: Value, kind: Any) -> Value:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


def write(b: Builder, pointer: Value, value: Value) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def keep_order(b: Builder) -> None:
    """Emit a fence that no load moves past.

    LLVM would otherwise load early, and spill sums to make room.
    """
    b.fence("acq_rel", "singlethread")


def pin(context: Any, b: Builder, x: Value) -> Value:
    """Force a value to be computed here and as written.

    LLVM would otherwise delay or regroup sums, and spill.
    """
    if not has_feature(context, "avx2"):
        return x
    count = x.type.count
    if x.type.get_abi_size(context.target_data) <= (64 if has_feature(context, "avx512f") else 32):
        return b.asm(ir.FunctionType(x.type, [x.type]), "", "=v,0", [x], side_effect=True)
    halves = (pick(b, x, x, range(i, i + count // 2)) for i in (0, count // 2))
    low, high = (pin(context, b, half) for half in halves)
    return pick(b, low, high, range(count))


def prefetch(b: Builder, pointer: Value) -> None:
    address = b.bitcast(pointer, I8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def pick(b: Builder, x: Value, y: Value, indices: abc.Iterable[int]) -> Value:
    """Shuffle lanes of x and y, which are numbered end to end."""
    chosen = list(indices)
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(chosen))(chosen))


def look_up(context: Any, b: Builder, table: Value, codes: Value) -> Value:
    """The entry in a table of 16 bytes for each of 16, 32 or 64 codes from 0 to 15."""
    count = codes.type.count
    if count == 64 and has_feature(context, "avx512bw"):
        tables = pick(b, table, table, (i % 16 for i in range(64)))
        return call(b, "llvm.x86.avx512.pshuf.b.512", codes.type, tables, codes)
    if count > (32 if has_feature(context, "avx2") else 16):
        halves = (pick(b, codes, codes, range(i, i + count // 2)) for i in (0, count // 2))
        low, high = (look_up(context, b, table, half) for half in halves)
        return pick(b, low, high, range(count))
    if count == 32:
        return call(b, "llvm.x86.avx2.pshuf.b", codes.type, pick(b, table, table, range(32)), codes)
    if has_feature(context, "ssse3"):
        return call(b, "llvm.x86.ssse3.pshuf.b.128", codes.type, table, codes)
    if has_feature(context, "neon"):
        return call(b, "llvm.aarch64.neon.tbl1.v16i8", codes.type, table, codes)
    found = codes
    for lane in map(I32, range(count)):
        found = b.insert_element(
            found, b.extract_element(table, b.extract_element(codes, lane)), lane
        )
    return found


def constant_words(b: Builder, table: Any) -> Value:
    """A pointer to a copy, within the kernel, of a NumPy array of 32-bit words."""
    name = f"samebits_table_{xxhash.xxh3_64_hexdigest(table.tobytes())}"
    if name not in b.module.globals:
        cgutils.global_constant(b.module, name, ir.ArrayType(I32, len(table))(table.tolist()))
    return b.bitcast(b.module.globals[name], I32.as_pointer())


def gather(
    b: Builder, start: Value, indices: Value, mask: Value = None, others: Value = None
) -> Value:
    """The 32-bit word at start + index, for each index. Lanes outside `mask` come from `others`."""
    count, pointers = indices.type.count, b.gep(start, [I32(0)], inbounds=True)
    # llvmlite's builder takes no vector as an index.
    pointers.indices, pointers.type = [indices], ir.VectorType(start.type, count)
    mask = mask or every(ir.VectorType(ir.IntType(1), count), 1)
    operands = pointers, I32(1), mask, others or indices.type(None)
    return call(b, f"llvm.masked.gather.v{count}i32.v{count}p0", indices.type, *operands)


def widen(context: Any, b: Builder, pointer: Value, stored: str, count: int = LANES) -> Value:
    """Load `count` numbers as float32, which is exact."""
    if count < LANES:  # LLVM loads only those that are kept
        whole = widen(context, b, pointer, stored)
        return pick(b, whole, whole, range(count))
    if stored == "float32":
        return read(b, pointer, FLOATS)
    if stored == "int8":
        return b.sitofp(b.sext(read(b, pointer, ir.VectorType(I8, LANES)), WORDS), FLOATS)
    if stored == "bfloat16":
        return b.bitcast(b.shl(b.zext(read(b, pointer, SHORTS), WORDS), words(16)), FLOATS)
    return from_halves(context, b, read(b, pointer, SHORTS))


def from_halves(context: Any, b: Builder, halves: Value) -> Value:
    if _converts_halves(context):
        return b.fpext(b.bitcast(halves, HALVES), FLOATS)
    bits = b.zext(halves, WORDS)
    size = b.shl(b.and_(bits, words(0x7FFF)), words(13))
    finite = b.bitcast(b.fmul(b.bitcast(size, FLOATS), floats(2.0**112)), WORDS)
    special = b.icmp_signed(">=", size, words(0x7C00 << 13))
    size = b.select(special, b.or_(size, words(0x7F800000)), finite)
    return b.bitcast(b.or_(size, b.shl(b.and_(bits, words(0x8000)), words(16))), FLOATS)


def to_halves(context: Any, b: Builder, x: Value) -> Value:
    """Round to the nearest float16, ties to even, saturating at its largest finite value."""
    x = larger(b, floats(-65504.0), smaller(b, floats(65504.0), x))
    if _converts_halves(context):
        return b.fptrunc(x, HALVES)
    bits = b.bitcast(x, WORDS)
    size = b.and_(bits, words(0x7FFFFFFF))
    odd = b.and_(b.lshr(size, words(13)), words(1))
    normal = b.lshr(b.add(b.add(size, words(0xFFF - (112 << 23))), odd), words(13))
    # Next to 0.5, float32's spacing is that of float16's subnormals, so the adder rounds for us.
    tiny = b.sub(b.bitcast(b.fadd(b.bitcast(size, FLOATS), floats(0.5)), WORDS), words(126 << 23))
    half = b.select(b.icmp_signed("<", size, words(113 << 23)), tiny, normal)
    half = b.select(b.fcmp_unordered("uno", x, x), words(0x7E00), half)
    return b.trunc(b.or_(half, b.and_(b.lshr(bits, words(16)), words(0x8000))), SHORTS)


def _converts_halves(context: Any) -> bool:
    # Elsewhere LLVM emits a call to a helper that Numba does not link.
    return has_feature(context, "f16c") or has_feature(context, "neon")
