"""How a panel of 16 outputs stores quantised weights, and the code that reads them.

A strip is a run of spans. A span is its scales and any offsets, and then a block for each 32
inputs: any steps, and the codes. Each of those has the 16 outputs side by side.

- Codes of 8 bits are [k / 2, output, 2], or if they are floats [k, output].
- Others are [k / 8, output, 4] bytes, each with the low 4 bits of the code at k in its low half and
  those at k + 4 in its high half. Any higher bits follow as [output, 4] bytes, in which the codes
  at k, k + 4, k + 8 and so on have their turn from the lowest bit up.

A word is the two or four codes of an output that meet one 32-bit word of activations.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir

from ...blocks import BLOCK, FACTORS, FLOAT4_DOUBLED, BlockFormat, Blocks
from ...ops import Array
from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
from .chain import at

# A kernel finds its format from the type of its weight pointer.
FORMATS: dict[str, BlockFormat] = {}


def name_of(form: BlockFormat) -> str:
    name = "_".join(map(str, ["blocks", *vars(form).values()]))
    FORMATS[name] = form
    return name


def format_named(name: str) -> BlockFormat:
    """The format of a pointer's name, which may end in "+" and a choice of instructions."""
    return FORMATS[name.partition("+")[0]]


@functools.cache
def span_type(form: BlockFormat) -> np.dtype[Any]:
    block: list[Any] = [
        (x, "i1", (BLOCK // form.shared_by(x), LANES))
        for x in ("scale_steps", "offset_steps")
        if form.has(x)
    ]
    if form.table == "float8":
        block.append(("codes", "u1", (BLOCK, LANES)))
    elif form.bits == 8:
        block.append(("codes", "u2", (BLOCK // 2, LANES)))
    else:
        block.append(("codes", "u4", (form.bits, LANES)))
    floats: list[Any] = [(x, form.scale_type, LANES) for x in ("scales", "offsets") if form.has(x)]
    return np.dtype([*floats, ("blocks", block, (form.span // BLOCK,))])


def zero_of(form: BlockFormat) -> int:
    """The number that the kernels add to a level to make an unsigned code."""
    return -form.levels.start if form.bits < 8 else 0


def write_rows(spans: Array, strips: Array, lanes: Array, rows: Blocks) -> None:
    """Write quantised rows into `spans`, which is [strip, span]."""
    blocks = spans["blocks"]
    fields = {
        x: spans[x] if x in ("scales", "offsets") else blocks[x]
        for x in FACTORS
        if rows.format.has(x)
    }
    given = rows.arrays() | {"codes": _words(rows)}
    for name, field in (fields | {"codes": blocks["codes"]}).items():
        field[strips, ..., lanes] = given[name].reshape(len(rows), *field.shape[1:-1])


def _words(rows: Blocks) -> Array:
    bits, codes = rows.format.bits, np.ascontiguousarray(rows.codes)
    if bits == 8:
        return codes if rows.format.table else codes.view(np.uint16)
    words = codes.view(np.uint32).reshape(-1, 8)
    packed = np.zeros((len(words), bits), np.uint32)
    packed[:, :4] = words[:, ::2] & 0x0F0F0F0F | (words[:, 1::2] & 0x0F0F0F0F) << 4
    for word in range(8 if bits > 4 else 0):
        which, shift = divmod(word * (bits - 4), 8)
        packed[:, 4 + which] |= (words[:, word] >> 4 & 0x0F0F0F0F) << shift
    return packed


class BlockReader:
    """Reads one block of a strip, for a run of neighbouring outputs."""

    def __init__(
        self,
        context: Any,
        b: Builder,
        form: BlockFormat,
        strip: Value,
        block: Value,
        first: Value,
        lanes: int,
    ) -> None:
        self._context, self._b, self._form, self._first, self.lanes = context, b, form, first, lanes
        self._span_type, count = span_type(form), g.I64(form.span // BLOCK)
        self._block_type = self._span_type["blocks"].base
        self._span = at(b, strip, b.udiv(block, count), self._span_type.itemsize)
        blocks = at(b, self._span, _offset(self._span_type, "blocks"))
        self._block = at(b, blocks, b.urem(block, count), self._block_type.itemsize)

    def word(self, word: int) -> Value:
        """One word's codes: signed 16-bit levels for an 8-bit format, and otherwise
        unsigned bytes.
        """
        b, bits, shorts = self._b, self._form.bits, self.vector(g.I16, 2)
        if bits == 8:
            return b.sext(self._read("codes", word, g.I8, 2), shorts)
        low = b.lshr(self._read("codes", word // 2, g.I16, 2), g.every(shorts, 4 * (word % 2)))
        codes = b.and_(low, g.every(shorts, 0x0F0F))
        if bits > 4:
            which, shift = divmod(word * (bits - 4), 8)
            high = self._read("codes", 4 + which, g.I16, 2)
            high = (b.shl if shift < 4 else b.lshr)(high, g.every(shorts, abs(shift - 4)))
            codes = b.or_(codes, b.and_(high, g.every(shorts, 0x0101 * (2**bits - 16))))
        codes = b.bitcast(codes, self.vector(g.I8, 4))
        if self._form.table:
            table = ir.VectorType(g.I8, 16)([x + zero_of(self._form) for x in FLOAT4_DOUBLED])
            return g.look_up(self._context, b, table, codes)
        return codes

    def floats(self, k: int, scales: Value) -> Value:
        """The weights at k, from 8-bit floats.

        Their bits read as a float16 that is 256 times too small.
        """
        b = self._b
        moved = b.shl(b.sext(self._read("codes", k, g.I8, 1), g.SHORTS), g.every(g.SHORTS, 7))
        halves = b.and_(moved, g.every(g.SHORTS, ~0x4000))
        return b.fmul(g.from_halves(self._context, b, halves), b.fmul(scales, g.floats(256.0)))

    def scales(self, group: int) -> Value:
        return self._factor("scales", "scale_steps", group)

    def offsets(self) -> Value:
        return self._factor("offsets", "offset_steps", 0)

    def vector(self, element: Any, times: int = 1) -> Any:
        return ir.VectorType(element, self.lanes * times)

    def _factor(self, name: str, steps: str, group: int) -> Value:
        b, field = self._b, self._span_type[name].base
        pointer = at(
            b, at(b, self._span, _offset(self._span_type, name)), self._first, field.itemsize
        )
        values = g.widen(self._context, b, pointer, field.name, self.lanes)
        if self._form.has(steps):
            return b.fmul(values, b.sitofp(self._read(steps, group, g.I8, 1), values.type))
        return values

    def _read(self, name: str, index: int, element: Any, times: int) -> Value:
        b, size = self._b, element.width // 8 * times
        start = at(b, self._block, _offset(self._block_type, name) + index * LANES * size)
        return g.read(b, at(b, start, self._first, size), self.vector(element, times))


def _offset(dtype: Any, field: str) -> int:
    return dtype.fields[field][1]
