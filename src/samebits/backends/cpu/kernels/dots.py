"""The inner loop of quantised products.

K is cut into blocks of 32. A block's dot product is taken in integers, so it is exact in any
order and with any instructions. Each output is then one chain of multiply-adds over the blocks.

A weight block, for a panel of 16 outputs, is 16 bfloat16 scales and then
- in 8 bits, [k / 2, output, 2] signed bytes, which meet 16-bit activations;
- in 4 bits, [k / 8, output, 4] bytes, which meet 8-bit activations. A byte holds the value at k
  in its low half and the one at k + 4 in its high half, each plus 8.
An activation block is its 32 integers, a float32 scale, and an int32 that cancels the plus 8.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
from ..runtime.memory import GROUP
from .chain import Prefetcher, at, call_outlined, for_each_count

Place = tuple[Value, Value]  # a weight block, and the first of a register's outputs in it

BLOCK = 32
ROWS = 4  # the most rows in one call
SCALE_BYTES = 2 * LANES
# A kernel learns the precision from the type of its pointer to the weights.
BITS = {"int8": 8, "uint8": 4}
# Multiply lanes, and add each pair of neighbours. By the lanes of 32 bits that a register has.
PAIRS_OF_SHORTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
PAIRS_OF_BYTES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


def block_bytes(bits: int) -> int:
    return SCALE_BYTES + LANES * BLOCK * bits // 8


def activation_words(bits: int) -> int:
    return 2 * bits + 2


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
    bits, size = BITS[weights.stored], types.int64

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        call_outlined(b, f"dots_{bits}", args, lambda b, *a: _Emitter(context, b, bits).emit(*a))

    return types.void(x, size, size, weights, size, size, out, ahead, size), emit


@intrinsic
def round_block(typing: Any, x: Any, out: Any, weights: Any) -> Any:
    """Write 32 floats as the activation block that suits these weights."""
    bits = BITS[weights.stored]
    limit = float(2 ** (2 * bits - 1) - 1)

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        halves = [g.read(b, at(b, args[0], i), g.FLOATS) for i in (0, LANES)]
        # Compared as integers, NaN is the largest size, so it reaches the scale.
        sizes = [b.and_(b.bitcast(half, g.WORDS), g.words(0x7FFFFFFF)) for half in halves]
        sizes = g.call(b, "llvm.smax.v16i32", g.WORDS, *sizes)
        top = b.bitcast(g.call(b, "llvm.vector.reduce.smax.v16i32", g.I32, sizes), g.F32)
        usable = b.fcmp_ordered(">", top, g.F32(2.0**-100))
        factor = g.splat(b, b.select(usable, b.fdiv(g.F32(limit), top), g.F32(0)))
        # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
        shifted = (b.fadd(b.fmul(half, factor), g.floats(12582912.0)) for half in halves)
        whole = [b.sub(b.bitcast(half, g.WORDS), g.words(0x4B400000)) for half in shifted]
        for i, half in enumerate(whole):
            narrow = b.trunc(half, ir.VectorType(ir.IntType(2 * bits), LANES))
            g.write(b, at(b, args[1], i * bits), narrow)
        g.write(b, at(b, args[1], 2 * bits), b.fdiv(top, g.F32(limit)))
        if bits == 4:
            total = g.call(b, "llvm.vector.reduce.add.v16i32", g.I32, b.add(*whole))
            g.write(b, at(b, args[1], 2 * bits + 1), b.mul(total, g.I32(-8)))

    return types.void(x, out, weights), emit


class _Emitter:
    """Works in the CPU's own registers, each of which holds `lanes` outputs."""

    def __init__(self, context: Any, b: Builder, bits: int) -> None:
        self.b, self.bits = b, bits
        wide = g.has_feature(context, "avx512bw")
        self.lanes = 16 if wide else 8 if g.has_feature(context, "avx2") else 4
        self.accumulators = 16 if wide or g.has_feature(context, "neon") else 8

    def emit(self, *args: Value) -> None:
        x, x_stride, rows, weights, gap, blocks, out, ahead, pace = args
        b, prefetch = self.b, Prefetcher(self.b, ahead, pace)

        def tile(count: int) -> None:
            width = min(self.lanes << (self.accumulators // count).bit_length() - 1, GROUP)
            for i in range(0, count * GROUP, LANES):
                g.write(b, at(b, out, i), g.floats(0.0))
            with cgutils.for_range(b, blocks) as block:
                w = at(b, weights, block.index, block_bytes(self.bits))
                first = at(b, x, block.index, activation_words(self.bits))
                xs = [at(b, first, row, x_stride) for row in range(count)]
                for _ in range(2):  # the scales
                    prefetch()
                with cgutils.for_range_slice(b, g.I64(0), g.I64(GROUP), g.I64(width)) as (i, _):
                    columns = [b.add(i, g.I64(j)) for j in range(0, width, self.lanes)]
                    places = [
                        (at(b, w, b.lshr(x, g.I64(4)), gap), b.and_(x, g.I64(LANES - 1)))
                        for x in columns
                    ]
                    sums = self._multiply(xs, places, prefetch)
                    self._scale(sums, xs, places, at(b, out, i))

        for_each_count(b, rows, ROWS, tile)

    def _multiply(
        self, xs: list[Value], places: list[Place], prefetch: Prefetcher
    ) -> dict[tuple[int, int], Value]:
        """One block's integer sums, by row and column."""
        b, sums = self.b, dict[tuple[int, int], Value]()
        each = 2 if self.bits == 8 else 4  # bytes of one output that are read together
        for word in range(2 * self.bits):
            step, high = divmod(word, each // 2)
            offset = SCALE_BYTES + step * each * LANES
            # Spread the prefetches, one for each 64 bytes.
            done = 2 * self.lanes * len(places)
            for _ in range((word + 1) * done // 64 - word * done // 64):
                prefetch()
            loaded = [self._weights(at(b, at(b, w, offset), i, each), high) for w, i in places]
            for row, x in enumerate(xs):
                value = self._splat(g.read(b, at(b, x, word), g.I32))
                for i, weight in enumerate(loaded):
                    product = self._pairs(weight, b.bitcast(value, weight.type))
                    # Sixteen products of 4 by 8 bits still fit in 16 bits.
                    sums[row, i] = self._pin(b.add(sums[row, i], product) if word else product)
        return sums

    def _scale(
        self,
        sums: dict[tuple[int, int], Value],
        xs: list[Value],
        places: list[Place],
        out: Value,
    ) -> None:
        b, floats, words = self.b, self._of(g.F32), self._of(g.I32)
        for i, (w, column) in enumerate(places):
            scales = b.zext(g.read(b, at(b, w, column, 2), self._of(g.I16)), words)
            scales = b.bitcast(b.shl(scales, _all(words, 16)), floats)
            for row, x in enumerate(xs):
                total, tail = sums[row, i], at(b, x, 2 * self.bits)
                if self.bits == 4:
                    offset = self._splat(g.read(b, at(b, tail, 1), g.I32))
                    total = b.add(self._pairs(total, _all(total.type, 1)), offset)
                place = at(b, out, row * GROUP + i * self.lanes)
                scale = b.fmul(scales, self._splat(g.read(b, tail, g.F32)))
                terms = b.sitofp(total, floats), scale, g.read(b, place, floats)
                g.write(b, place, g.call(b, f"llvm.fma.v{self.lanes}f32", floats, *terms))

    def _weights(self, pointer: Value, high: int) -> Value:
        b, shorts, octets = self.b, self._of(g.I16, 2), self._of(g.I8, 4)
        if self.bits == 8:
            return b.sext(g.read(b, pointer, self._of(g.I8, 2)), shorts)
        moved = b.lshr(g.read(b, pointer, shorts), _all(shorts, 4 * high))
        return b.bitcast(b.and_(moved, _all(shorts, 0x0F0F)), octets)

    def _pairs(self, x: Value, y: Value) -> Value:
        b, count, bits = self.b, x.type.count, x.type.element.width
        twice = ir.IntType(2 * bits)
        if name := (PAIRS_OF_BYTES if bits == 8 else PAIRS_OF_SHORTS).get(self.lanes):
            return g.call(b, name, ir.VectorType(twice, count // 2), x, y)
        product = b.mul(*(b.sext(z, ir.VectorType(twice, count)) for z in (x, y)))
        picks = (ir.VectorType(g.I32, count // 2)(list(range(i, count, 2))) for i in (0, 1))
        return b.add(*(b.shuffle_vector(product, product, pick) for pick in picks))

    def _pin(self, x: Value) -> Value:
        """Keep LLVM from regrouping the sums, which would spill them."""
        if self.lanes == 4:
            return x
        return self.b.asm(ir.FunctionType(x.type, [x.type]), "", "=v,0", [x], side_effect=True)

    def _splat(self, scalar: Value) -> Value:
        return g.splat(self.b, scalar, self.lanes)

    def _of(self, element: Any, times: int = 1) -> Any:
        return ir.VectorType(element, self.lanes * times)


def _all(kind: Any, value: int) -> Value:
    return ir.Constant(kind, [value] * kind.count)
