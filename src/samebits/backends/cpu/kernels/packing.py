"""The format that keeps bfloat16 weights in 12 bits without loss, and the code that reads it.

A weight's high byte is its sign and seven bits of its exponent, so neighbours share a few values of
it. A block is a run along K of one strip: a header, and then units. A unit stands for 64 weights,
which are two cache lines of a plain strip. It is their 64 low bytes, and then 32 bytes of codes
into the header's table of 16 high bytes, the first line's codes in the low halves.

A weight whose high byte is not in the table has a patch: (64 + its index in the block) << 16 | its
bits. Patches come in order, and 0 ends them. So zeroed memory is a block of zeros.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..runtime import codegen as g
from ..runtime.codegen import Builder, Value

UNIT, UNIT_DEPTH, UNIT_BYTES = 64, 4, 96  # its weights, its values of k, and its size
# After the table, a header has the first patch and the address of the others.
FIRST_PATCH, OTHER_PATCHES, HEADER_BYTES = 16, 24, 32
TABLE, BYTES, LINE = ir.VectorType(g.I8, 16), ir.VectorType(g.I8, 32), ir.VectorType(g.I16, 32)
# The order of a line's bytes, in which x86 and Arm both interleave two vectors quickest.
ORDER = [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]


class Unpacker:
    """Goes through a block's units in order."""

    def __init__(self, context: Any, b: Builder, block: Value) -> None:
        self._context, self._b, self._block = context, b, block
        patch = g.read(b, self._at(FIRST_PATCH), g.I32)
        others = g.read(b, self._at(OTHER_PATCHES), g.I32.as_pointer())
        self._patch, self._others = (cgutils.alloca_once_value(b, x) for x in (patch, others))
        g.prefetch(b, b.gep(others, [g.I64(16)]))

    def unpack(self, index: Value, out: Value) -> None:
        """Write a unit's two lines."""
        b, out = self._b, self._b.bitcast(out, g.I16.as_pointer())
        unit = b.gep(self._at(HEADER_BYTES), [b.mul(index, g.I64(UNIT_BYTES))])
        table = g.read(b, self._block, TABLE)
        codes = g.read(b, b.gep(unit, [g.I64(UNIT)]), BYTES)
        for line in range(2):
            own = b.and_(b.lshr(codes, g.every(BYTES, 4 * line)), g.every(BYTES, 15))
            lows = g.read(b, b.gep(unit, [g.I64(32 * line)]), BYTES)
            highs = g.look_up(self._context, b, table, own)
            both = g.pick(b, lows, highs, (i + half for i in ORDER for half in (0, 32)))
            g.write(b, b.gep(out, [g.I64(32 * line)]), both)
        self._apply_patches(b.trunc(b.add(index, g.I64(1)), g.I32), out)

    def _apply_patches(self, number: Value, out: Value) -> None:
        b = self._b
        apply, done = b.append_basic_block(), b.append_basic_block()

        def branch() -> None:
            is_due = b.icmp_unsigned("==", b.lshr(b.load(self._patch), g.I32(22)), number)
            b.cbranch(is_due, apply, done).set_weights([1, 100])

        branch()
        b.position_at_end(apply)
        patch, others = b.load(self._patch), b.load(self._others)
        within = b.and_(b.lshr(patch, g.I32(16)), g.I32(UNIT - 1))
        b.store(b.trunc(patch, g.I16), b.gep(out, [within]))
        b.store(b.load(others), self._patch)
        b.store(b.gep(others, [g.I64(1)]), self._others)
        branch()
        b.position_at_end(done)

    def _at(self, offset: int) -> Value:
        return self._b.gep(self._block, [g.I64(offset)])


@intrinsic
def unpack(typing: Any, block: Any, depth: Any, out: Any) -> Any:
    """Write a block of so many values of k as a plain strip has it."""

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        unpacker, lines = Unpacker(context, b, args[0]), b.bitcast(args[2], g.I16.as_pointer())
        with cgutils.for_range(b, b.udiv(args[1], g.I64(UNIT_DEPTH))) as unit:
            unpacker.unpack(unit.index, b.gep(lines, [b.mul(unit.index, g.I64(UNIT))]))

    return types.void(block, types.int64, out), emit


@intrinsic
def pack_unit(typing: Any, lines: Any, base: Any, lowest: Any, unit: Any) -> Any:
    """Returns whether any weight needs a patch. Of a code, the top bit is the sign. The rest is
    how far the high byte's size is above `base`, or 0 for the size `lowest`.
    """

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> Value:
        bases, lowests = (g.splat(b, b.trunc(x, g.I8), 32) for x in args[1:3])
        codes, misses = g.every(BYTES, 0), g.I32(0)
        for line in range(2):
            both = g.read(b, b.gep(args[0], [g.I64(32 * line)]), ir.VectorType(g.I8, 64))
            lows, highs = (g.pick(b, both, both, (2 * i + x for i in ORDER)) for x in (0, 1))
            g.write(b, b.gep(args[3], [g.I64(32 * line)]), lows)
            sizes = b.and_(highs, g.every(BYTES, 0x7F))
            is_above = b.icmp_signed(">", sizes, bases)
            steps = b.select(is_above, b.sub(sizes, bases), g.every(BYTES, 0))
            signs = b.lshr(b.xor(highs, sizes), g.every(BYTES, 4))
            codes = b.or_(codes, b.shl(b.or_(steps, signs), g.every(BYTES, 4 * line)))
            is_coded = b.or_(is_above, b.icmp_signed("==", sizes, lowests))
            misses = b.or_(misses, b.bitcast(b.not_(is_coded), g.I32))
        g.write(b, b.gep(args[3], [g.I64(UNIT)]), codes)
        return b.icmp_unsigned("!=", misses, g.I32(0))

    return types.boolean(lines, types.int64, types.int64, unit), emit
