"""The terms of a quantised product, as one choice of instructions meets them.

K is cut into stretches, whose activations share a scale. Products are summed in integers, which is
exact in any order and with any instructions. Each output is then one chain of multiply-adds:

- In a stretch of one block: the first group's sum, then any offset, then any second group's sum.
- In a longer stretch: any offsets in order, and then the total of each group's sum times its step.

Codes of 8 bits meet activations of 16, and shorter codes those of 8. A stretch of activations is
its integers, and then its tail: the scale, for each offset the negated float sum of the rounded
activations, and for each integer sum the number that cancels the codes' zero.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...blocks import BLOCK, INT8
from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
from ..runtime.memory import round_up
from .chain import at
from .layouts import format_named

# Suffixes to a format's name, by which kernels are compiled.
FUSED = "+fused"  # the fused dot instructions
EXPANDED = "+expanded"  # weights are decoded once for all rows; see `expansion.py`
TILED = "+tiled"  # Intel's tile registers, which take expanded weights


class Terms:
    def __init__(self, name: str) -> None:
        self.form = form = format_named(name)
        self.name, self.is_tiled = name, TILED in name
        self.blocks = form.stretch // BLOCK
        self.block_words = 16 if form.bits == 8 else 8
        self.words = self.blocks * self.block_words
        self.levels, self.folds = form.levels, False  # whether the levels include their steps
        if self.blocks > 1 and isinstance(form.steps, range) and EXPANDED in name:
            ends = [x[end] for x in (form.levels, form.steps) for end in (0, -1)]
            products = [level * step for level in ends[:2] for step in ends[2:]]
            folded = range(min(products), max(products) + 1)
            if self.is_tiled or (FUSED in name and _fits_a_byte(folded)):
                self.levels, self.folds = folded, True
        # What the kernel adds to a level. Only tiles multiply signed bytes by signed bytes.
        self.zero = 0 if self.is_tiled or form.bits == 8 else -self.levels.start
        self.groups = 1 if self.folds else BLOCK // form.group  # integer sums in a block
        self.offsets = BLOCK // form.offset_group if form.offsets else 0  # in a block
        # A tile multiplies bytes, so anything wider meets it in two planes.
        self.planes = 1 + (self.is_tiled and (form.bits == 8 or not _fits_a_byte(self.levels)))

        # The places in a stretch of activations, in words.
        self.scale_at, self.sums_at = self.words, self.words + 1
        self.zeros_at = self.sums_at + self.blocks * self.offsets
        self.zeros = 0 if not self.zero else 1 if self.folds else self.blocks * self.groups
        self.stretch_words = self.zeros_at + self.zeros
        if self.is_tiled and self.blocks > 1:  # a tile's row is then a whole cache line
            self.stretch_words = round_up(self.stretch_words, 16)
        if form.table == "float8":  # its activations stay floats
            self.words = self.block_words = self.stretch_words = BLOCK


terms_named = functools.cache(Terms)


def _fits_a_byte(levels: range) -> bool:
    return levels[0] in INT8 and levels[-1] in INT8


@intrinsic
def stretch_sizes(typing: Any, weights: Any) -> Any:
    """The inputs in a stretch of these weights, and the words that its activations take."""
    terms, pair = terms_named(weights.stored), types.UniTuple(types.int64, 2)

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> Value:
        return context.make_tuple(b, pair, [g.I64(terms.form.stretch), g.I64(terms.stretch_words)])

    return pair(weights), emit


@intrinsic
def round_stretch(typing: Any, x: Any, out: Any, weights: Any) -> Any:
    """Write floats as the stretch of activations that suits these weights."""
    terms = terms_named(weights.stored)
    bits = terms.block_words
    limit = float(2 ** (bits - 1) - 1)

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        runs = [g.read(b, at(b, args[0], i, LANES), g.FLOATS) for i in range(2 * terms.blocks)]
        # Magnitudes are compared as integers. NaN is then the largest, so it reaches the scale.
        sizes = [b.and_(b.bitcast(run, g.WORDS), g.words(0x7FFFFFFF)) for run in runs]
        largest = functools.reduce(functools.partial(g.call, b, "llvm.smax.v16i32", g.WORDS), sizes)
        top = b.bitcast(g.call(b, "llvm.vector.reduce.smax.v16i32", g.I32, largest), g.F32)
        usable = b.fcmp_ordered(">", top, g.F32(2.0**-100))
        factor = g.splat(b, b.select(usable, b.fdiv(g.F32(limit), top), g.F32(0)))
        # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
        shifted = (b.fadd(b.fmul(run, factor), g.floats(12582912.0)) for run in runs)
        whole = [b.sub(b.bitcast(run, g.WORDS), g.words(0x4B400000)) for run in shifted]
        for i, run in enumerate(whole):
            narrow = b.trunc(run, ir.VectorType(ir.IntType(bits), LANES))
            g.write(b, at(b, args[1], i * bits // 2), narrow)

        def sums(count: int) -> list[Value]:
            """The sums of so many equal parts of the stretch."""
            each = len(whole) // max(count, 1)
            parts = (functools.reduce(b.add, whole[i * each :][:each]) for i in range(count))
            return [g.call(b, "llvm.vector.reduce.add.v16i32", g.I32, part) for part in parts]

        g.write(b, at(b, args[1], terms.scale_at), scale := b.fdiv(top, g.F32(limit)))
        for place, total in enumerate(sums(terms.blocks * terms.offsets), terms.sums_at):
            g.write(b, at(b, args[1], place), b.fneg(b.fmul(b.sitofp(total, g.F32), scale)))
        for place, total in enumerate(sums(terms.zeros), terms.zeros_at):
            g.write(b, at(b, args[1], place), b.mul(total, g.I32(-terms.zero)))

    return types.void(x, out, weights), emit
