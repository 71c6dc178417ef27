"""The inner loop of quantised products. `layouts.py` has the weights, and `terms.py` the sums.

Floats of 8 bits are no integers, and are widened into the usual chain.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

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
from .expansion import ExpandedBlock
from .layouts import BlockReader, format_named, span_type
from .terms import EXPANDED, FUSED, terms_named

Sums: TypeAlias = dict[tuple[int, int], Value]  # keyed by row and register

ROWS = 4  # the most rows in one call
# Multiply lanes, and add each pair of neighbours. By the lanes of 32 bits that a register has.
PAIRS_OF_SHORTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
PAIRS_OF_BYTES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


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


def inner_loop(emitter: Callable[[Any, Builder, str], "Dots"]) -> Any:
    """An intrinsic for out[row, 64] = x[row] @ four panels of weights, `gap` bytes apart.

    With expanded weights, the chains continue from what `out` holds. Otherwise it prefetches from
    one of `ahead` for each cache line that it reads, and that one then moves on by `pace` bytes.
    """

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
        size, name = types.int64, weights.stored

        def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
            call_outlined(b, f"dots_{name}", args, lambda b, *a: emitter(context, b, name).emit(*a))

        return types.void(x, size, size, weights, size, size, out, ahead, size), emit

    return dots


@intrinsic
def read_block(typing: Any, strip: Any, block: Any, column: Any, out: Any) -> Any:
    """Write one output's 32 weights as floats."""
    form = format_named(strip.stored)

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        reader = BlockReader(context, b, form, args[0], args[1], args[2], lanes=LANES)
        if form.table == "float8":
            for k in range(BLOCK):
                weights = reader.floats(k, reader.scales(0))
                g.write(b, at(b, args[3], k), b.extract_element(weights, g.I32(0)))
            return
        each = 2 if form.bits == 8 else 4
        for k in range(0, BLOCK, each):
            levels, scales = reader.word(k // each, 0), reader.scales(k // form.group)
            values = b.sitofp(g.pick(b, levels, levels, range(each)), ir.VectorType(g.F32, each))
            values = b.fmul(g.pick(b, scales, scales, [0] * each), values)
            if form.offsets:
                offsets = reader.offsets(k // form.offset_group)
                values = b.fsub(values, g.pick(b, offsets, offsets, [0] * each))
            g.write(b, at(b, args[3], k), values)

    return types.void(strip, types.int64, types.int64, out), emit


class Dots:
    """Emits the inner loop for the CPU's native registers, each of which holds `lanes` outputs."""

    def __init__(self, context: Any, b: Builder, name: str) -> None:
        self.context, self.b, self.terms = context, b, terms_named(name)
        self.form = self.terms.form
        self.lanes = lanes_of(context)
        self.is_expanded = EXPANDED in name
        self.fused = fused_instruction(context, self.form) if FUSED in name else None
        self.accumulators = 16 if self.lanes == 16 or g.has_feature(context, "neon") else 8
        # Only VNNI takes codes above 127. Other instructions take their two halves in turn.
        is_vnni = "vpdpbusd" in (self.fused or "")
        self.halves = self.form.bits < 8 and len(self.form.levels) > 128 and not is_vnni

    def emit(self, *args: Value) -> None:
        x, x_stride, rows, weights, gap, blocks, out, ahead, pace = args
        b, terms, self.prefetch = self.b, self.terms, Prefetcher(self.b, ahead, pace)

        def tile(count: int) -> None:
            fitting = self.accumulators // count // (2 if self.halves else 1)
            width = min(self.lanes << fitting.bit_length() - 1, GROUP)
            for i in range(0, 0 if self.is_expanded else count * GROUP, LANES):
                g.write(b, at(b, out, i), g.floats(0.0))
            with cgutils.for_range(b, blocks) as block:
                first = at(b, x, block.index, terms.activation_words)
                xs = [at(b, first, row, x_stride) for row in range(count)]
                with cgutils.for_range(b, g.I64(GROUP // width)) as part:
                    i = b.mul(part.index, g.I64(width))
                    columns = [b.or_(i, g.I64(j)) for j in range(0, width, self.lanes)]
                    readers = self.readers(weights, gap, columns, block.index)
                    self._add_block(xs, readers, at(b, out, i))

        for_each_count(b, rows, ROWS, tile)

    def readers(self, weights: Value, gap: Value, columns: list[Value], block: Value) -> list[Any]:
        b, found = self.b, list[Any]()
        for column in columns:
            strip = at(b, weights, b.udiv(column, g.I64(LANES)), gap)
            place = (strip, block, b.urem(column, g.I64(LANES)), self.lanes)
            if self.is_expanded:
                found.append(ExpandedBlock(b, self.terms, *place))
            else:
                found.append(BlockReader(self.context, b, self.form, *place))
        return found

    def add_scaled(self, value: Value, total: Value, scales: Value, x: Value) -> Value:
        """Continue a chain with one row's integer sums."""
        scale = self.b.fmul(scales, self.tail(x, self.terms.scale_at, g.F32))
        return self._fma(self.b.sitofp(total, scale.type), scale, value)

    def add_offsets(self, value: Value, offsets: list[Value], x: Value) -> Value:
        for nth, offset in enumerate(offsets, self.terms.sums_at):
            value = self._fma(offset, self.tail(x, nth, g.F32), value)
        return value

    def tail(self, x: Value, word: int, kind: Any) -> Value:
        return g.splat(self.b, g.read(self.b, at(self.b, x, word), kind), self.lanes)

    def _add_block(self, xs: list[Value], readers: list[Any], out: Value) -> None:
        b, terms = self.b, self.terms
        for group in range(terms.groups):
            sums = self._multiply(xs, readers, group)
            for i, reader in enumerate(readers):
                scales = reader.scales(group)
                offsets = [reader.offsets(x) for x in range(0 if group else terms.offsets)]
                for row, x in enumerate(xs):
                    place = at(b, out, row * GROUP + i * self.lanes)
                    total = sums[row, i]
                    if not self.fused:  # read only now, so that the zeros occupy no registers
                        total = b.add(total, self._zeros(x, group))
                    value = self.add_scaled(g.read(b, place, scales.type), total, scales, x)
                    g.write(b, place, self.add_offsets(value, offsets, x))
                g.keep_order(b)  # or LLVM keeps all of `out` in registers, and spills them

    def _zeros(self, x: Value, group: int) -> Value:
        """The term in a row's integer sums that cancels the codes' zero."""
        if not self.terms.zero:
            return g.every(ir.VectorType(g.I32, self.lanes), 0)
        return self.tail(x, self.terms.zeros_at + group, g.I32)

    def _multiply(self, xs: list[Value], readers: list[Any], group: int) -> Sums:
        """The 32-bit integer sums of one group of a block. Only fused sums include the zeros.

        Short codes are summed in 16 bits for as long as they cannot overflow.
        """
        b, terms, each = self.b, self.terms, self.terms.words // self.terms.groups
        sums: list[Sums] = [{}, {}]
        if self.fused:
            zeros = [self._zeros(x, group) for x in xs]
            sums[0] = {(row, i): x for row, x in enumerate(zeros) for i in range(len(readers))}
        short: list[Sums] = [{}, {}]
        in_short = 2**15 // (2 * 127 * (16 if self.halves else len(self.form.levels)))
        for nth, word in enumerate(range(group * each, (group + 1) * each), 1):
            self.prefetch_for(word, self.lanes * len(readers))
            loaded = [
                (i, half, codes)
                for i, reader in enumerate(readers)
                for half, codes in enumerate(self._halves_of(reader.word(word, terms.zero)))
            ]
            for row, x in enumerate(xs):
                # One load serves the whole row, since LLVM merges no loads across a pinned sum.
                value = g.splat(b, g.read(b, at(b, x, word), g.I32), self.lanes)
                for i, half, codes in loaded:
                    operands = codes, b.bitcast(value, codes.type)
                    if self.fused:
                        before = sums[half].get((row, i), g.every(value.type, 0))
                        sums[half][row, i] = g.call(b, self.fused, value.type, before, *operands)
                    else:
                        pairs = self._pairs(*operands)
                        self._add((short if in_short else sums)[half], (row, i), pairs)
            if short[0] and (nth % in_short == 0 or nth == each):
                for half, totals in enumerate(short):
                    for key, total in totals.items():
                        self._add(sums[0], key, self._pairs(total, g.every(total.type, 16**half)))
                    totals.clear()
        for key, high in sums[1].items():
            sums[0][key] = b.add(sums[0][key], b.shl(high, g.every(high.type, 4)))
        return sums[0]

    def _halves_of(self, codes: Value) -> list[Value]:
        if not self.halves:
            return [codes]
        return [
            self.b.and_(codes, g.every(codes.type, 15)),
            self.b.lshr(codes, g.every(codes.type, 4)),
        ]

    def prefetch_for(self, word: int, outputs: int) -> None:
        """Spread a block's prefetches over its words."""
        size, words = span_type(self.form).itemsize * BLOCK * outputs, self.terms.words
        lines = 0 if self.is_expanded else ceil_div(size, self.form.span * LANES * 64)
        for _ in range((word + 1) * lines // words - word * lines // words):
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


class _Float8Dots(Dots):
    def __init__(self, context: Any, b: Builder, name: str) -> None:
        super().__init__(context, b, name)
        self.accumulators, self.lanes = max(self.accumulators * self.lanes // LANES, ROWS), LANES

    def _add_block(self, xs: list[Value], readers: list[Any], out: Value) -> None:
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


def _emitter(context: Any, b: Builder, name: str) -> Dots:
    return (_Float8Dots if format_named(name).table == "float8" else Dots)(context, b, name)


dots = inner_loop(_emitter)
