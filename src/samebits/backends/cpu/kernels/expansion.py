"""Decodes a run of quantised weights into scratch memory, so that many rows share that work.

An expanded panel has an array for each kind of value, made of lines of 16 outputs. Its codes are
whole bytes, in the order in which tiles read them.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ....util.integers import ceil_div
from ...blocks import BLOCK
from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
from .chain import PANELS, Prefetcher, at, call_outlined
from .layouts import BlockReader, span_type
from .terms import Terms, terms_named

RUN = 32  # the blocks that are expanded at once
LINE = 64  # bytes
ROOM_BYTES = PANELS * RUN * (2 * 16 + 6) * LINE  # enough for any format


@functools.cache
def panel_type(terms: Terms) -> np.dtype[Any]:
    lines = {"plane 0": terms.words, "plane 1": terms.words * (terms.planes - 1)}
    lines |= {"scales": terms.groups, "offsets": terms.offsets}
    return np.dtype([(name, "u1", (RUN, count, LINE)) for name, count in lines.items()])


@intrinsic
def panel_bytes(typing: Any, weights: Any) -> Any:
    size = panel_type(terms_named(weights.stored)).itemsize
    return types.int64(weights), lambda *_: g.I64(size)


class ExpandedBlock:
    """One block of an expanded panel. It reads as `BlockReader` does."""

    def __init__(
        self, b: Builder, terms: Terms, panel: Value, block: Value, first: Value, lanes: int
    ) -> None:
        self._b, self._terms, self._block, self._lanes = b, terms, block, lanes
        self._start = at(b, panel, first, 4)

    def line(self, name: str, index: int) -> Value:
        fields: Any = panel_type(self._terms).fields
        kind, offset = fields[name][:2]
        start = at(self._b, self._start, offset + index * LINE)
        return at(self._b, start, self._block, kind.itemsize // RUN)

    def word(self, word: int, zero: int) -> Value:
        return self._read("plane 0", word, ir.IntType(self._terms.words))

    def scales(self, group: int) -> Value:
        return self._b.bitcast(self._read("scales", group, g.I32), self._floats)

    def offsets(self, group: int) -> Value:
        return self._b.bitcast(self._read("offsets", group, g.I32), self._floats)

    @property
    def _floats(self) -> Any:
        return ir.VectorType(g.F32, self._lanes)

    def _read(self, name: str, index: int, element: Any) -> Value:
        kind = ir.VectorType(element, self._lanes * 32 // element.width)
        return g.read(self._b, self.line(name, index), kind)


@intrinsic
def expand(
    typing: Any, weights: Any, gap: Any, first_block: Any, blocks: Any, room: Any, ahead: Any
) -> Any:
    """Expand some blocks of four panels, which are `gap` bytes apart, and prefetch as many."""
    terms, size = terms_named(weights.stored), types.int64

    def body(context: Any, b: Builder, *args: Value) -> None:
        weights, gap, first_block, blocks, room, ahead = args
        form, prefetch = terms.form, Prefetcher(b, ahead, g.I64(LINE))
        with cgutils.for_range(b, blocks) as block, cgutils.for_range(b, g.I64(PANELS)) as panel:
            for _ in range(ceil_div(span_type(form).itemsize * BLOCK, form.span * LINE)):
                prefetch()
            strip, nth = at(b, weights, panel.index, gap), b.add(first_block, block.index)
            target = at(b, room, panel.index, panel_type(terms).itemsize)
            _expand_block(
                b,
                terms,
                BlockReader(context, b, form, strip, nth, g.I64(0), LANES),
                ExpandedBlock(b, terms, target, block.index, g.I64(0), LANES),
            )
        b.ret_void()

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        call_outlined(b, f"expand_{terms.name}", args, functools.partial(body, context))

    return types.void(weights, size, size, size, room, ahead), emit


def _expand_block(b: Builder, terms: Terms, source: BlockReader, target: ExpandedBlock) -> None:
    lines = dict[tuple[str, int], Value]()
    for word in range(terms.words):
        if terms.planes == 2:  # one for the activations' low bytes, and one for their high bytes
            levels = source.word(word, 0)
            planes = [
                b.and_(levels, g.every(levels.type, 255)),
                b.shl(levels, g.every(levels.type, 8)),
            ]
        else:
            planes = [source.word(word, terms.zero)]
        lines |= {(f"plane {nth}", word): plane for nth, plane in enumerate(planes)}
    lines |= {("scales", group): source.scales(group) for group in range(terms.groups)}
    lines |= {("offsets", group): source.offsets(group) for group in range(terms.offsets)}
    for place, values in lines.items():
        g.write(b, target.line(*place), values)
