"""The inner loop of quantised products. `layouts.py` describes the weights.

K is cut into blocks of 32. A block's dot product is taken in integers, so it is exact in any
order and with any instructions. Each output is then one chain of multiply-adds over the blocks.

Codes of 8 bits meet activations of 16, and shorter codes those of 8. A block of activations is its
integers, and then the words that `Tail` names. Floats of 8 bits are no integers, and are widened
into the usual chain.
"""

from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ....util.integers import ceil_div
from ...blocks import BLOCK, BlockFormat
from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
from ..runtime.memory import GROUP
from .chain import Prefetcher, at, call_outlined, for_each_count
from .layouts import FORMATS, BlockReader, format_named, span_type, zero_of

Sums = dict[tuple[int, int], Value]  # keyed by row and register

ROWS = 4  # the most rows in one call
FUSED = "+fused"  # a suffix to a format's name that selects the fused dot instructions
# Multiply lanes, and add each pair of neighbours. By the lanes of 32 bits that a register has.
PAIRS_OF_SHORTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
PAIRS_OF_BYTES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


class Tail(IntEnum):
    SCALE = 0
    SUM = 1  # the negated float sum of the rounded activations, for the offsets
    ZEROS = 2  # for each group, the integer that cancels its codes' zero


class Factors(NamedTuple):
    """The scales and any offsets of one group of a block, for a register of outputs."""

    group: int
    scales: Value
    offsets: Value | None


def integer_words(form: BlockFormat) -> int:
    return 16 if form.bits == 8 else 8


def activation_words(form: BlockFormat) -> int:
    if form.table == "float8":
        return BLOCK
    return integer_words(form) + Tail.ZEROS + (BLOCK // form.group if zero_of(form) else 0)


def lanes_of(context: Any) -> int:
    """How many outputs fit in one of the CPU's registers."""
    return 16 if g.has_feature(context, "avx512bw") else 8 if g.has_feature(context, "avx2") else 4


def fused_instruction(context: Any, form: BlockFormat) -> str | None:
    """The VNNI or Arm instruction that adds a word's products to a 32-bit sum, or None."""
    lanes = lanes_of(context)
    if form.table == "float8":
        return None
    if lanes > 4 and g.has_feature(context, "avx512vnni" if lanes == 16 else "avxvnni"):
        return f"llvm.x86.avx512.{'vpdpwssd' if form.bits == 8 else 'vpdpbusd'}.{32 * lanes}"
    if form.bits < 8 and g.has_feature(context, "dotprod"):
        return "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return None


@intrinsic
def dots(
    typing: Any,
    x: Any,
    x_stride: Any,
    rows: Any,
    weights: Any,
    gap: Any,
    blocks: Any,
    out: Any,
    ahead: Any,
    pace: Any,
) -> Any:
    """out[row, 64] = x[row] @ four panels of weights, `gap` bytes apart. For each cache line that
    it reads, it prefetches from one of `ahead`, which then moves on by `pace` bytes.
    """
    size, name = types.int64, weights.stored

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        kind = _Float8Dots if format_named(name).table == "float8" else Dots
        call_outlined(b, f"dots_{name}", args, lambda b, *a: kind(context, b, name).emit(*a))

    return types.void(x, size, size, weights, size, size, out, ahead, size), emit


@intrinsic
def round_block(typing: Any, x: Any, out: Any, weights: Any) -> Any:
    """Write 32 floats as the block of activations that suits these weights."""
    form = FORMATS[weights.stored]
    words = integer_words(form)
    limit = float(2 ** (words - 1) - 1)

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        halves = [g.read(b, at(b, args[0], i), g.FLOATS) for i in (0, LANES)]
        # Magnitudes are compared as integers. NaN is then the largest, so it reaches the scale.
        sizes = [b.and_(b.bitcast(half, g.WORDS), g.words(0x7FFFFFFF)) for half in halves]
        sizes = g.call(b, "llvm.smax.v16i32", g.WORDS, *sizes)
        top = b.bitcast(g.call(b, "llvm.vector.reduce.smax.v16i32", g.I32, sizes), g.F32)
        usable = b.fcmp_ordered(">", top, g.F32(2.0**-100))
        factor = g.splat(b, b.select(usable, b.fdiv(g.F32(limit), top), g.F32(0)))
        # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
        shifted = (b.fadd(b.fmul(half, factor), g.floats(12582912.0)) for half in halves)
        whole = [b.sub(b.bitcast(half, g.WORDS), g.words(0x4B400000)) for half in shifted]
        for i, half in enumerate(whole):
            narrow = b.trunc(half, ir.VectorType(ir.IntType(words), LANES))
            g.write(b, at(b, args[1], i * words // 2), narrow)

        tail, scale = at(b, args[1], words), b.fdiv(top, g.F32(limit))
        g.write(b, at(b, tail, Tail.SCALE), scale)
        each = [
            g.call(b, "llvm.vector.reduce.add.v16i32", g.I32, x) for x in (*whole, b.add(*whole))
        ]
        if form.offsets:
            g.write(b, at(b, tail, Tail.SUM), b.fneg(b.fmul(b.sitofp(each[2], g.F32), scale)))
        if zero := zero_of(form):
            for group, total in enumerate(each[2:] if form.group == BLOCK else each[:2]):
                g.write(b, at(b, tail, Tail.ZEROS + group), b.mul(total, g.I32(-zero)))

    return types.void(x, out, weights), emit


@intrinsic
def read_block(typing: Any, strip: Any, block: Any, column: Any, out: Any) -> Any:
    """Write one output's 32 weights as floats."""
    form = FORMATS[strip.stored]

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        reader = BlockReader(context, b, form, args[0], args[1], args[2], lanes=LANES)
        if form.table == "float8":
            for k in range(BLOCK):
                g.write(
                    b,
                    at(b, args[3], k),
                    b.extract_element(reader.floats(k, reader.scales(0)), g.I32(0)),
                )
            return
        each = BLOCK // integer_words(form)
        for word in range(integer_words(form)):
            codes = reader.word(word)
            levels = g.pick(b, codes, codes, range(each))
            levels = b.sub(levels, g.every(levels.type, zero_of(form)))
            scales = reader.scales(word * each // form.group)
            values = b.sitofp(levels, ir.VectorType(g.F32, each))
            values = b.fmul(g.pick(b, scales, scales, [0] * each), values)
            if form.offsets:
                values = b.fsub(values, g.pick(b, reader.offsets(), scales, [0] * each))
            g.write(b, at(b, args[3], word * each), values)

    return types.void(strip, types.int64, types.int64, out), emit


class Dots:
    """Emits the body of `dots`.

    It works in the CPU's native registers, each of which holds `lanes` outputs.
    """

    def __init__(self, context: Any, b: Builder, name: str) -> None:
        self.context, self.b, self.form = context, b, format_named(name)
        self.fused = fused_instruction(context, self.form) if name.endswith(FUSED) else None
        self.lanes, self.words = lanes_of(context), integer_words(self.form)
        self.accumulators = 16 if self.lanes == 16 or g.has_feature(context, "neon") else 8

    def emit(self, *args: Value) -> None:
        x, x_stride, rows, weights, gap, blocks, out, ahead, pace = args
        b, form, self.prefetch = self.b, self.form, Prefetcher(self.b, ahead, pace)
        reader = partial(self.reader, weights, gap)

        def tile(count: int) -> None:
            width = min(self.lanes << (self.accumulators // count).bit_length() - 1, GROUP)
            for i in range(0, count * GROUP, LANES):
                g.write(b, at(b, out, i), g.floats(0.0))
            with cgutils.for_range(b, blocks) as block:
                first = at(b, x, block.index, activation_words(form))
                xs = [at(b, first, row, x_stride) for row in range(count)]
                with cgutils.for_range(b, g.I64(GROUP // width)) as part:
                    i = b.mul(part.index, g.I64(width))
                    columns = (b.or_(i, g.I64(j)) for j in range(0, width, self.lanes))
                    self._add_block(xs, [reader(block.index, x) for x in columns], at(b, out, i))

        for_each_count(b, rows, ROWS, tile)

    def reader(self, weights: Value, gap: Value, block: Value, column: Value) -> BlockReader:
        b = self.b
        strip, first = (
            at(b, weights, b.udiv(column, g.I64(LANES)), gap),
            b.urem(column, g.I64(LANES)),
        )
        return BlockReader(self.context, b, self.form, strip, block, first, self.lanes)

    def factors(self, reader: BlockReader, group: int) -> Factors:
        offsets = reader.offsets() if self.form.offsets and group == 0 else None
        return Factors(group, reader.scales(group), offsets)

    def add_scaled(self, total: Value, x: Value, factors: Factors, place: Value) -> None:
        """Continue the chains at `place` with one row's integer sums of one group."""
        b = self.b
        if zero_of(self.form):
            total = b.add(total, self._tail(x, Tail.ZEROS + factors.group, g.I32))
        scale = b.fmul(factors.scales, self._tail(x, Tail.SCALE, g.F32))
        value = self._fma(b.sitofp(total, scale.type), scale, g.read(b, place, scale.type))
        if factors.offsets:
            value = self._fma(factors.offsets, self._tail(x, Tail.SUM, g.F32), value)
        g.write(b, place, value)

    def _add_block(self, xs: list[Value], readers: list[BlockReader], out: Value) -> None:
        b, groups = self.b, BLOCK // self.form.group
        each = self.words // groups
        for group in range(groups):
            sums = self._multiply(xs, readers, range(group * each, (group + 1) * each))
            for i, reader in enumerate(readers):
                factors = self.factors(reader, group)
                for row, x in enumerate(xs):
                    place = at(b, out, row * GROUP + i * self.lanes)
                    self.add_scaled(sums[row, i], x, factors, place)
                g.keep_order(b)  # or LLVM keeps all of `out` in registers, and spills them

    def _multiply(self, xs: list[Value], readers: list[BlockReader], words: range) -> Sums:
        """The 32-bit integer sums of a block.

        Short codes are summed in 16 bits for as long as they cannot overflow.
        """
        b, sums, short = self.b, Sums(), Sums()
        in_short = 2**15 // (2 * 127 * len(self.form.levels))
        for nth, word in enumerate(words, 1):
            self.prefetch_for(word, self.lanes * len(readers))
            loaded = [reader.word(word) for reader in readers]
            for row, x in enumerate(xs):
                value = g.splat(b, g.read(b, at(b, x, word), g.I32), self.lanes)
                for i, codes in enumerate(loaded):
                    operands = codes, b.bitcast(value, codes.type)
                    if self.fused:
                        before = sums.get((row, i), g.every(value.type, 0))
                        sums[row, i] = g.call(b, self.fused, value.type, before, *operands)
                    else:
                        self._add(short if in_short else sums, (row, i), self._pairs(*operands))
            if short and (nth % in_short == 0 or nth == len(words)):
                for key, total in short.items():
                    self._add(sums, key, self._pairs(total, g.every(total.type, 1)))
                short.clear()
        return sums

    def prefetch_for(self, word: int, outputs: int) -> None:
        """Spreads a block's prefetches over its words."""
        lines = ceil_div(
            span_type(self.form).itemsize * BLOCK * outputs, self.form.span * LANES * 64
        )
        for _ in range((word + 1) * lines // self.words - word * lines // self.words):
            self.prefetch()

    def _add(self, sums: Sums, key: tuple[int, int], term: Value) -> None:
        sums[key] = g.pin(
            self.context, self.b, self.b.add(sums[key], term) if key in sums else term
        )

    def _pairs(self, x: Value, y: Value) -> Value:
        b, count, bits = self.b, x.type.count, x.type.element.width
        twice = ir.IntType(2 * bits)
        if name := (PAIRS_OF_BYTES if bits == 8 else PAIRS_OF_SHORTS).get(self.lanes):
            return g.call(b, name, ir.VectorType(twice, count // 2), x, y)
        product = b.mul(*(b.sext(z, ir.VectorType(twice, count)) for z in (x, y)))
        return b.add(*(g.pick(b, product, product, range(i, count, 2)) for i in (0, 1)))

    def _fma(self, x: Value, y: Value, z: Value) -> Value:
        return g.call(self.b, f"llvm.fma.v{self.lanes}f32", x.type, x, y, z)

    def _tail(self, x: Value, word: int, kind: Any) -> Value:
        return g.splat(self.b, g.read(self.b, at(self.b, x, self.words + word), kind), self.lanes)


class _Float8Dots(Dots):
    def __init__(self, context: Any, b: Builder, name: str) -> None:
        super().__init__(context, b, name)
        self.accumulators, self.lanes = max(self.accumulators * self.lanes // LANES, ROWS), LANES
        self.words = BLOCK

    def _add_block(self, xs: list[Value], readers: list[BlockReader], out: Value) -> None:
        b, scales = self.b, [reader.scales(0) for reader in readers]
        places = {
            (row, i): at(b, out, row * GROUP + i * LANES)
            for row in range(len(xs))
            for i in range(len(readers))
        }
        sums = {key: g.read(b, place, g.FLOATS) for key, place in places.items()}
        for k in range(BLOCK):
            self.prefetch_for(k, LANES * len(readers))
            for i, reader in enumerate(readers):
                weights = reader.floats(k, scales[i])
                for row, x in enumerate(xs):
                    total = g.fma(b, g.splat(b, b.load(at(b, x, k))), weights, sums[row, i])
                    sums[row, i] = g.pin(self.context, b, total)
        for key, place in places.items():
            g.write(b, place, sums[key])
