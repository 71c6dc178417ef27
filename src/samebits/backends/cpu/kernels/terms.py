"""The terms of a quantised product, as one choice of instructions meets them.

K is cut into blocks of 32, whose activations share a scale. Longer blocks would be faster on tiles,
but a model with a few huge activations then answers with noise. Products are summed in integers,
which is exact in any order and with any instructions. Each output is then one chain of
multiply-adds: for each block the first group's sum, then any offsets, then any second group's sum.

Codes of 8 bits meet activations of 16, and shorter codes those of 8. A block of activations is its
integers, and then its tail: the scale, for each offset the negated float sum of the rounded
activations, and for each group the number that cancels the codes' zero.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...blocks import BLOCK
from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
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
        self.words = 16 if form.bits == 8 else 8  # of a block's integers
        # What the kernel adds to a level. Only tiles multiply signed bytes by signed bytes.
        self.zero = 0 if self.is_tiled or form.bits == 8 else -form.levels.start
        self.groups = BLOCK // form.group  # integer sums in a block
        self.offsets = BLOCK // form.offset_group if form.offsets else 0  # in a block
        # A tile multiplies bytes, so 16-bit activations meet the weights in two planes.
        self.planes = 2 if self.is_tiled and form.bits == 8 else 1

        # The places in a block of activations, in words.
        self.scale_at, self.sums_at = self.words, self.words + 1
        self.zeros_at, self.zeros = self.sums_at + self.offsets, self.groups if self.zero else 0
        self.activation_words = self.zeros_at + self.zeros
        if form.table == "float8":  # its activations stay floats
            self.words = self.activation_words = BLOCK


terms_named = functools.cache(Terms)


@intrinsic
def activation_words(typing: Any, weights: Any) -> Any:
    """The words in a block of the activations that these weights multiply."""
    words = terms_named(weights.stored).activation_words
    return types.int64(weights), lambda *_: g.I64(words)


@intrinsic
def round_block(typing: Any, x: Any, out: Any, weights: Any) -> Any:
    """Write 32 floats as the block of activations that suits these weights."""
    terms = terms_named(weights.stored)
    bits = terms.words
    limit = float(2 ** (bits - 1) - 1)

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        runs = [g.read(b, at(b, args[0], i, LANES), g.FLOATS) for i in range(2)]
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
            """The sums of so many equal parts of the block."""
            each = len(whole) // max(count, 1)
            parts = (functools.reduce(b.add, whole[i * each :][:each]) for i in range(count))
            return [g.call(b, "llvm.vector.reduce.add.v16i32", g.I32, part) for part in parts]

        g.write(b, at(b, args[1], terms.scale_at), scale := b.fdiv(top, g.F32(limit)))
        for place, total in enumerate(sums(terms.offsets), terms.sums_at):
            g.write(b, at(b, args[1], place), b.fneg(b.fmul(b.sitofp(total, g.F32), scale)))
        for place, total in enumerate(sums(terms.zeros), terms.zeros_at):
            g.write(b, at(b, args[1], place), b.mul(total, g.I32(-terms.zero)))

    return types.void(x, out, weights), emit
