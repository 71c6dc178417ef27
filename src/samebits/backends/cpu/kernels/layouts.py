"""How a panel of 16 outputs stores quantised weights, and the code that reads them.

A strip is a run of spans. A span is its scales, any offsets and steps, and then a block for each 32
inputs. Each of those has the 16 outputs side by side. Steps with at most 16 values take four bits.

A word is the two or four codes of an output that meet one 32-bit word of activations.

- Codes of 8 bits are [k / 2, output, 2], or if they are floats [k, output].
- Shorter codes are cut into planes of 4, 2 or 1 bits. A plane is [n, output, 4] bytes, in which the
  words have their turn from the lowest bit up.
- With a grid, a block has each index's low byte, then the indices' other bits, and then any signs.
  A grid's entry reads as a line of a 4-bit plane, and a shift puts the signs into that line.
"""

import functools
from typing import Any

import numpy as np
import xxhash
from llvmlite import ir

from ....util.integers import ceil_div
from ...blocks import BLOCK, BlockFormat, Blocks, Grid
from ...specs import Array
from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
from .chain import at

STEPS = ("scale_steps", "offset_steps")
# The bits in each plane of a code, from its lowest.
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}
# For a byte of eight inputs' signs: each sign at the lowest bit of its input's place in a line.
SIGN_PLACES: Any = sum(
    (np.arange(256, dtype="u4") >> k & 1) << k % 4 * 8 + k // 4 * 4 for k in range(8)
)
# A kernel finds its format from the type of its weight pointer.
FORMATS: dict[str, BlockFormat] = {}


def name_of(form: BlockFormat) -> str:
    name = f"blocks_{xxhash.xxh3_64_hexdigest(str(form).encode())}"
    FORMATS[name] = form
    return name


def format_named(name: str) -> BlockFormat:
    """The format of a pointer's name, which may end in "+" and a choice of instructions."""
    return FORMATS[name.partition("+")[0]]


@functools.cache
def span_type(form: BlockFormat) -> np.dtype[Any]:
    block: list[Any]
    if grid := form.grid:
        count = BLOCK // grid.run
        high_bytes = ceil_div(count * (grid.index_bits - 8), 8)
        block = [("codes", "u1", (count, LANES)), ("high", "u1", (high_bytes, LANES))]
        block.append(("signs", "u4", (int(grid.has_signs), LANES)))
    elif form.table == "float8":
        block = [("codes", "u1", (BLOCK, LANES))]
    elif form.bits == 8:
        block = [("codes", "u2", (BLOCK // 2, LANES))]
    else:
        block = [("codes", "u4", (form.bits, LANES))]
    floats: list[Any] = [(x, form.scale_type, LANES) for x in ("scales", "offsets") if form.has(x)]
    steps = [
        (x, "u1", (form.span // form.shared_by(x) * _step_bits(form) // 8, LANES))
        for x in filter(form.has, STEPS)
    ]
    return np.dtype([*floats, *steps, ("blocks", block, (form.span // BLOCK,))])


def _step_bits(form: BlockFormat) -> int:
    return 4 if isinstance(form.steps, range) and len(form.steps) <= 16 else 8


def write_rows(spans: Array, strips: Array, lanes: Array, rows: Blocks) -> None:
    """Write quantised rows into `spans`, which is [strip, span]."""
    for name, values in _stored_arrays(rows).items():
        field = spans[name] if name in (spans.dtype.names or ()) else spans["blocks"][name]
        field[strips, ..., lanes] = values.reshape(len(rows), *field.shape[1:-1])


def _stored_arrays(rows: Blocks) -> dict[str, Array]:
    form, arrays = rows.format, rows.arrays()
    for name in filter(form.has, STEPS):
        if isinstance(form.steps, range) and _step_bits(form) == 4:
            places = (arrays[name] - form.steps.start) // form.steps.step
            arrays[name] = _packed(places.reshape(-1, 2), 4)
        arrays[name] = arrays[name].view(np.uint8)
    if not (grid := form.grid):
        return arrays | {"codes": _words(rows)}
    if grid.index_bits > 8:
        arrays["high"] = _packed(
            rows.codes.reshape(-1, BLOCK // grid.run) >> 8, grid.index_bits - 8
        )
    if grid.has_signs:
        lines = SIGN_PLACES[arrays["signs"]].reshape(-1, 4)
        arrays["signs"] = sum(lines[:, line] << line for line in range(4))
    return arrays | {"codes": rows.codes.astype(np.uint8)}


def _packed(values: Array, bits: int) -> Array:
    """Each row's values, end to end in bytes from the lowest bit."""
    each = min(8 // bits, values.shape[1])
    runs = values.astype(np.uint8).reshape(len(values), -1, each)
    return np.asarray(sum(runs[..., nth] << nth * bits for nth in range(each)))


def _words(rows: Blocks) -> Array:
    bits, codes = rows.format.bits, np.ascontiguousarray(rows.codes)
    if bits == 8:
        return codes if rows.format.table else codes.view(np.uint16)
    words = codes.view(np.uint32).reshape(-1, 8)
    packed, below = np.zeros((len(words), bits), np.uint32), 0
    for width in PLANES[bits]:
        plane = words >> below & 0x01010101 * (2**width - 1)
        for word in range(8):
            line, shift = divmod(word * width, 8)
            packed[:, below + line] |= plane[:, word] << shift
        below += width
    return packed


@functools.cache
def _grid_lines(grid: Grid) -> Array:
    """Each entry of a grid as a line of a 4-bit plane. An entry of four fills the low halves."""
    words = np.frombuffer(grid.entries, np.uint32).reshape(len(grid.codes), -1)
    return np.asarray(sum(words[:, nth] << 4 * nth for nth in range(words.shape[1])))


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
        self._block_type, self._nth = self._span_type["blocks"].base, b.urem(block, count)
        self._span = at(b, strip, b.udiv(block, count), self._span_type.itemsize)
        blocks = at(b, self._span, _offset(self._span_type, "blocks"))
        self._block = at(b, blocks, self._nth, self._block_type.itemsize)
        self._grid_lines: dict[int, Value] = {}

    def word(self, word: int, zero: int) -> Value:
        """One word's levels plus `zero`, as bytes. An 8-bit format's levels have 16 bits."""
        b, form, shorts = self._b, self._form, self.vector(g.I16, 2)
        if form.bits == 8:
            return b.sext(self._read("codes", word, g.I8, 2), shorts)
        codes, below = g.every(shorts, 0), 0
        for width in PLANES[form.bits]:
            line, shift = divmod(word * width, 8)
            plane = self._grid_line(line) if form.grid else self._read("codes", below + line, g.I32)
            move = b.shl if shift < below else b.lshr
            plane = move(b.bitcast(plane, shorts), g.every(shorts, abs(shift - below)))
            codes = b.or_(codes, b.and_(plane, g.every(shorts, 0x0101 * (2**width - 1) << below)))
            below += width
        codes = b.bitcast(codes, self.vector(g.I8, 4))
        if listed := form.listed_levels:
            table = ir.VectorType(g.I8, 16)([x + zero for x in listed])
            return g.look_up(self._context, b, table, codes)
        return b.add(codes, g.every(codes.type, zero - form.zero))

    def floats(self, k: int, scales: Value) -> Value:
        """The weights at k, from 8-bit floats."""
        b = self._b
        return b.fmul(self._shrunk(self._read("codes", k, g.I8)), b.fmul(scales, g.floats(256.0)))

    def _step(self, group: int, name: str) -> Value:
        """A group's steps: integers, or floats if the format has those."""
        b, form, bits = self._b, self._form, _step_bits(self._form)
        nth = b.add(b.mul(self._nth, g.I64(BLOCK // form.shared_by(name))), g.I64(group))
        stored = self._lanes_at(self._span, self._span_type, name, b.udiv(nth, g.I64(8 // bits)))
        if not isinstance(form.steps, range):
            shrunk = self._shrunk(g.pick(b, stored, stored, (i % self.lanes for i in range(LANES))))
            whole = b.fmul(shrunk, g.floats(256.0))
            return g.pick(b, whole, whole, range(self.lanes))
        kind = self.vector(g.I32)
        if bits == 8:
            return b.sext(stored, kind)
        shift = g.splat(b, b.trunc(b.mul(b.urem(nth, g.I64(2)), g.I64(4)), g.I32), self.lanes)
        place = b.and_(b.lshr(b.zext(stored, kind), shift), g.every(kind, 15))
        return b.add(b.mul(place, g.every(kind, form.steps.step)), g.every(kind, form.steps.start))

    def scales(self, group: int) -> Value:
        return self._factor("scales", "scale_steps", group)

    def offsets(self, group: int) -> Value:
        return self._factor("offsets", "offset_steps", group)

    def vector(self, element: Any, times: int = 1) -> Any:
        return ir.VectorType(element, self.lanes * times)

    def _grid_line(self, line: int) -> Value:
        """The codes of eight inputs, looked up in the grid."""
        b, grid, kind = self._b, self._form.grid, self.vector(g.I32)
        assert grid
        if line not in self._grid_lines:
            codes, each = g.every(kind, 0), 8 // grid.run
            table = g.constant_words(b, _grid_lines(grid))
            for nth in range(each):
                entry = g.gather(b, table, self._index(grid, line * each + nth))
                codes = b.or_(codes, b.shl(entry, g.every(kind, 4 * nth)))
            if grid.has_signs:
                signs = b.shl(self._read("signs", 0, g.I32), g.every(kind, 3 - line))
                codes = b.or_(codes, b.and_(signs, g.every(kind, 0x88888888)))
            self._grid_lines[line] = codes
        return self._grid_lines[line]

    def _index(self, grid: Grid, nth: int) -> Value:
        b, kind, bits = self._b, self.vector(g.I32), grid.index_bits - 8
        low = b.zext(self._read("codes", nth, g.I8), kind)
        if not bits:
            return low
        byte, shift = divmod(nth * bits, 8)
        high = b.shl(b.zext(self._read("high", byte, g.I8), kind), g.every(kind, 8 - shift))
        return b.or_(low, b.and_(high, g.every(kind, (2**bits - 1) << 8)))

    def _shrunk(self, stored: Value) -> Value:
        """Sixteen 8-bit floats. Their bits read as a float16 that is 256 times too small."""
        b = self._b
        moved = b.shl(b.sext(stored, g.SHORTS), g.every(g.SHORTS, 7))
        return g.from_halves(self._context, b, b.and_(moved, g.every(g.SHORTS, ~0x4000)))

    def _factor(self, name: str, steps: str, group: int) -> Value:
        b, field = self._b, self._span_type[name].base
        pointer = at(
            b, at(b, self._span, _offset(self._span_type, name)), self._first, field.itemsize
        )
        values = g.widen(self._context, b, pointer, field.name, self.lanes)
        if not self._form.has(steps):
            return values
        step = self._step(group, steps)
        return b.fmul(values, step if step.type == values.type else b.sitofp(step, values.type))

    def _read(self, name: str, index: int, element: Any, times: int = 1) -> Value:
        return self._lanes_at(self._block, self._block_type, name, g.I64(index), element, times)

    def _lanes_at(
        self, base: Value, dtype: Any, name: str, index: Value, element: Any = g.I8, times: int = 1
    ) -> Value:
        """The outputs' values in one line of a field."""
        b, size = self._b, element.width // 8 * times
        start = at(b, at(b, base, _offset(dtype, name)), index, LANES * size)
        return g.read(b, at(b, start, self._first, size), self.vector(element, times))


def _offset(dtype: Any, field: str) -> int:
    return dtype.fields[field][1]
