"""The format that keeps bfloat16 weights in 12 bits without loss, and the code that reads it.

A weight's high byte is its sign and seven bits of its exponent, so neighbours share a few values of
it. A block is a run along K of one strip: a header, and then units. A unit stands for 64 weights,
which are two cache lines of a plain strip. It is their 64 low bytes, and then 32 bytes of codes
into the header's table of 16 high bytes, the first line's codes in the low halves.

A weight whose high byte is not in the table has a patch: (64 + its index in the block) << 16 | its
bits. Patches come in order, and 0 ends them. So zeroed memory is a block of zeros.
"""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..runtime import codegen as g
from ..runtime.codegen import Builder, Value
from ..runtime.memory import GROUP
from .chain import Chain, Sums, at, call_outlined

UNIT, UNIT_DEPTH, UNIT_BYTES = 64, 4, 96  # its weights, its values of k, and its size
# After the table, a header has the first patch, and the distance from the header to the others.
FIRST_PATCH, OTHER_PATCHES, HEADER_BYTES = 16, 24, 32
TABLE, BYTES = ir.VectorType(g.I8, 16), ir.VectorType(g.I8, 32)
# The order of a line's bytes, in which x86 and Arm both interleave two vectors quickest.
ORDER = [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]


class Unpacker:
    """Unpacks a block's cache lines in order."""

    def __init__(self, context: Any, b: Builder, block: Value) -> None:
        self._context, self._b, self._block = context, b, block
        self._unit = cgutils.alloca_once_value(b, self._at(HEADER_BYTES))
        self._patch, self._due = cgutils.alloca_once(b, g.I32), cgutils.alloca_once(b, g.I64)
        self._await(g.read(b, self._at(FIRST_PATCH), g.I32))
        distance = g.read(b, self._at(OTHER_PATCHES), g.I64)
        others = b.inttoptr(b.add(b.ptrtoint(block, g.I64), distance), g.I32.as_pointer())
        self._others = cgutils.alloca_once_value(b, others)
        g.prefetch(b, b.gep(others, [g.I64(16)]))

    def line(self, k: Value, half: int, room: Value, keep: bool) -> Value:
        """The first or second line of the unit at `k`.

        It is also written to `room` if it is kept or needs a patch.
        """
        b, unit = self._b, self._b.load(self._unit)
        codes = g.read(b, b.gep(unit, [g.I64(UNIT)]), BYTES)
        codes = b.and_(b.lshr(codes, g.every(BYTES, 4 * half)), g.every(BYTES, 15))
        highs = g.look_up(self._context, b, g.read(b, self._block, TABLE), codes)
        lows = g.read(b, b.gep(unit, [g.I64(32 * half)]), BYTES)
        both = b.bitcast(g.pick(b, lows, highs, (i + x for i in ORDER for x in (0, 32))), g.WORDS)
        line = cgutils.alloca_once_value(b, both)
        if keep:
            g.write(b, room, both)
        with b.if_then(b.icmp_signed("==", b.load(self._due), k), likely=False):
            g.write(b, room, both)
            self._apply_patches(k, half, b.bitcast(room, g.I16.as_pointer()))
            b.store(g.read(b, room, g.WORDS), line)
        if half:
            b.store(b.gep(unit, [g.I64(UNIT_BYTES)]), self._unit)
        return b.load(line)

    def _apply_patches(self, k: Value, half: int, line: Value) -> None:
        b = self._b
        check, apply, done = (b.append_basic_block() for _ in range(3))
        b.branch(check)
        b.position_at_end(check)
        patch, others = b.load(self._patch), b.load(self._others)
        within = b.sub(b.and_(b.lshr(patch, g.I32(16)), g.I32(UNIT - 1)), g.I32(32 * half))
        is_in_unit = b.icmp_signed("==", b.load(self._due), k)
        b.cbranch(b.and_(is_in_unit, b.icmp_unsigned("<", within, g.I32(32))), apply, done)
        b.position_at_end(apply)
        b.store(b.trunc(patch, g.I16), b.gep(line, [within]))
        self._await(b.load(others))
        b.store(b.gep(others, [g.I64(1)]), self._others)
        b.branch(check)
        b.position_at_end(done)

    def _await(self, patch: Value) -> None:
        b = self._b
        unit = b.sub(b.zext(b.lshr(patch, g.I32(22)), g.I64), g.I64(1))
        b.store(patch, self._patch)
        b.store(b.mul(unit, g.I64(UNIT_DEPTH)), self._due)

    def _at(self, offset: int) -> Value:
        return self._b.gep(self._block, [g.I64(offset)])


class _PackedChain(Chain):
    def add_all(self, sums: Sums, first: Value, width: int) -> None:
        b = self.b
        blocks, rooms = (
            self.some_of(b.extract_value(self.panels, i), first, width) for i in (0, 1)
        )
        unpackers = [Unpacker(self.context, b, block) for block in blocks]
        if len(sums) <= 2:
            self._add_from_registers(sums, unpackers, rooms[0])
        elif len(sums) * width > 4:
            self._add_from_memory(sums, unpackers, rooms)
        else:
            with b.if_else(b.icmp_signed("==", self.step, g.I64(0))) as (if_alone, if_reused):
                with if_alone:
                    self._add_from_registers(sums, unpackers, rooms[0])
                with if_reused:
                    self._add_from_memory(sums, unpackers, rooms)

    def fma(self, value: Value, weight: Value, total: Value) -> Value:
        return g.pin(self.context, self.b, super().fma(value, weight, total))

    def _add_from_registers(self, sums: Sums, unpackers: list[Unpacker], room: Value) -> None:
        """Add terms straight from each unpacked line, which is not kept for later tiles."""
        b = self.b
        with cgutils.for_range_slice(b, g.I64(0), self.depth, g.I64(UNIT_DEPTH)) as (k, _):
            for _ in unpackers:
                self.prefetch.two()
            for nth, (panel, unpacker) in itertools.product(range(2), enumerate(unpackers)):
                line = unpacker.line(k, nth, room, keep=False)
                for half in range(2):
                    self.add(sums, {panel: line}, b.add(k, g.I64(2 * nth)), half)

    def _add_from_memory(self, sums: Sums, unpackers: list[Unpacker], rooms: list[Value]) -> None:
        """Add terms from unpacked memory.

        Many sums leave no registers for a line, so each unit is unpacked a turn early.
        """
        b = self.b
        current = [cgutils.alloca_once_value(b, room) for room in rooms]
        coming = [cgutils.alloca_once_value(b, at(b, room, UNIT)) for room in rooms]

        def lines(units: list[Value], nth: int) -> list[Value]:
            return [at(b, b.load(unit), 32 * nth) for unit in units]

        def unpack(k: Value, nth: int, units: list[Value]) -> None:
            for unpacker, room in zip(unpackers, lines(units, nth), strict=True):
                unpacker.line(k, nth, room, keep=True)
                g.keep_order(b)

        for nth in range(2):
            unpack(g.I64(0), nth, current)
        with cgutils.for_range_slice(b, g.I64(0), self.depth, g.I64(UNIT_DEPTH)) as (k, _):
            for _ in unpackers:
                self.prefetch.two()
            for nth in range(2):
                unpack(b.add(k, g.I64(UNIT_DEPTH)), nth, coming)
                for half in range(2):
                    self.add(
                        sums, dict(enumerate(lines(current, nth))), b.add(k, g.I64(2 * nth)), half
                    )
                    g.keep_order(b)
            for now, later in zip(current, coming, strict=True):
                after = at(b, b.load(now), self.step, 2 * UNIT_DEPTH)
                b.store(b.load(later), now)
                b.store(after, later)


@intrinsic
def packed_chain(
    typing: Any, inputs: Any, panels: Any, step: Any, depth: Any, sums: Any, ahead: Any
) -> Any:
    """The packed form of `chain`, on four blocks.

    `panels` holds those blocks, and the plain panels that keep them unpacked for later tiles. That
    takes at least three rows, and room for one extra unit. If `step` is 0, nothing is kept, and
    the plain panels need room for only two units.
    """

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        given, kept, coming = (cgutils.unpack_tuple(b, args[i]) for i in (0, 4, 5))
        flat = [
            *given,
            args[1],
            g.I64(GROUP),
            args[2],
            args[3],
            kept[0],
            g.I64(GROUP),
            kept[1],
            *coming,
        ]
        call_outlined(
            b, "packed_chain", flat, lambda b, *a: _PackedChain(context, b, "bfloat16", a).emit()
        )

    return types.void(inputs, panels, types.int64, types.int64, sums, ahead), emit


@intrinsic
def unpack(typing: Any, block: Any, depth: Any, out: Any) -> Any:
    """Unpack a block of `depth` values of k into a plain strip."""

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        unpacker, plain = Unpacker(context, b, args[0]), b.bitcast(args[2], g.I16.as_pointer())
        with cgutils.for_range_slice(b, g.I64(0), args[1], g.I64(UNIT_DEPTH)) as (k, _):
            for half in range(2):
                room = b.gep(plain, [b.add(b.mul(k, g.I64(16)), g.I64(32 * half))])
                unpacker.line(k, half, room, keep=True)

    return types.void(block, types.int64, out), emit


@intrinsic
def pack_unit(typing: Any, lines: Any, base: Any, lowest: Any, unit: Any) -> Any:
    """Pack one unit, and return whether any weight needs a patch.

    A code's top bit is the sign. Its other bits say how far the high byte's magnitude is above
    `base`, and are 0 for the magnitude `lowest`.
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
