"""The inner loop of quantised products on Intel's tile registers (AMX).

Only the integer sums come from the tiles, and those are exact. The chains are those of `terms.py`.
A tile multiplies bytes, so the low and high bytes of 16-bit activations each meet a plane of the
weights.
"""

import ctypes
import functools
import itertools
import sys
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
from ..runtime.memory import GROUP
from .chain import PANELS, at
from .dots import Dots, inner_loop

ROWS = 16  # the rows of a tile register
LINE = 64  # the bytes in a row of a tile register
X_TILES, WEIGHT_TILES, SUM_TILES = (0, 7), (1, 2), (3, 4, 5, 6)
ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18  # Linux's numbers


@functools.cache
def is_usable() -> bool:
    """Whether the CPU has the tiles, and Linux has granted this process their use."""
    if sys.platform != "linux" or not g.has_feature(cpu_target.target_context, "amx-int8"):
        return False
    request = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


class Tiles:
    """Emits the tile instructions."""

    def __init__(self, b: Builder) -> None:
        self.b = b

    def configure(self, shapes: dict[int, tuple[Value, int]]) -> None:
        """Give each tile its rows, and its bytes in a row."""
        b, config = self.b, cgutils.alloca_once(self.b, g.I8, LINE)
        g.write(b, config, ir.VectorType(g.I8, LINE)([1] + [0] * (LINE - 1)))  # palette 1
        for tile, (rows, width) in shapes.items():
            g.write(b, at(b, config, 16 + 2 * tile), g.I16(width))
            g.write(b, at(b, config, 48 + tile), b.trunc(rows, g.I8))
        self.emit("ldtilecfg", config)

    def move(self, instruction: str, tile: int, memory: Value, stride: Value) -> None:
        self.emit(instruction, g.I8(tile), self.b.bitcast(memory, g.I8.as_pointer()), stride)

    def emit(self, instruction: str, *operands: Value) -> None:
        g.call(self.b, f"llvm.x86.{instruction}", ir.VoidType(), *operands)


class _TiledDots(Dots):
    """Emits the inner loop for up to 16 rows.

    Memory that a tile has written is slow to read at once. So the tiles work on the next block
    while the sums of the current one are scaled.
    """

    def __init__(self, context: Any, b: Builder, name: str) -> None:
        super().__init__(context, b, name)
        terms, self.lanes, self._tiles = self.terms, LANES, Tiles(b)
        self._depth = terms.words // terms.groups  # the words in one tile product
        # An instruction's name says whether the activations, and then the weights, are signed.
        self._products = ("tdpbusd", "tdpbssd")[-terms.planes :]
        keys = itertools.product(range(PANELS), range(terms.groups), range(terms.planes))
        self._sums = {key: cgutils.alloca_once(b, g.WORDS, ROWS) for key in keys}
        turns = zip(self._sums, itertools.cycle(SUM_TILES))
        self._sum_tiles, self._weight_tiles = dict(turns), itertools.cycle(WEIGHT_TILES)

    def emit(self, *args: Value) -> None:
        x, self._x_stride, self._rows, weights, gap, blocks, out, _, _ = args
        b, terms = self.b, self.terms
        shapes = dict.fromkeys(X_TILES, (self._rows, 4 * self._depth))
        shapes |= dict.fromkeys(WEIGHT_TILES, (g.I64(self._depth), LINE))
        self._tiles.configure(shapes | dict.fromkeys(SUM_TILES, (self._rows, LINE)))

        def block_at(nth: Value, panel: int) -> tuple[Value, Any]:
            """A block's activations, and the reader of its weights in one panel."""
            [reader] = self.readers(weights, gap, [g.I64(panel * LANES)], nth)
            return at(b, x, nth, terms.activation_words), reader

        for panel in range(PANELS):
            self._multiply_tiles(panel, *block_at(g.I64(0), panel))
            self._store_tiles(panel)
        with cgutils.for_range(b, blocks) as block:
            goes_on = b.icmp_signed("<", following := b.add(block.index, g.I64(1)), blocks)
            for panel in range(PANELS):
                with b.if_then(goes_on):
                    self._multiply_tiles(panel, *block_at(following, panel))
                self._scale(panel, *block_at(block.index, panel), at(b, out, panel * LANES))
                with b.if_then(goes_on):
                    self._store_tiles(panel)
        self._tiles.emit("tilerelease")
        b.ret_void()

    def _multiply_tiles(self, panel: int, x: Value, reader: Any) -> None:
        b, tiles, terms = self.b, self._tiles, self.terms
        for group, x_tile in enumerate(X_TILES[: terms.groups]):
            word = group * self._depth
            if panel == 0:
                tiles.move("tileloadd64", x_tile, at(b, x, word), b.mul(self._x_stride, g.I64(4)))
            for plane, product in enumerate(self._products):
                weight_tile = next(self._weight_tiles)
                sum_tile = self._sum_tiles[panel, group, plane]
                codes = reader.line(f"plane {plane}", word)
                tiles.move("tileloadd64", weight_tile, codes, g.I64(LINE))
                tiles.emit("tilezero", g.I8(sum_tile))
                tiles.emit(product, *map(g.I8, (sum_tile, x_tile, weight_tile)))

    def _store_tiles(self, panel: int) -> None:
        for key, memory in self._sums.items():
            if key[0] == panel:
                self._tiles.move("tilestored64", self._sum_tiles[key], memory, g.I64(LINE))

    def _scale(self, panel: int, x: Value, reader: Any, out: Value) -> None:
        """Continue each row's chains with a block's stored sums."""
        b, terms = self.b, self.terms
        scales = [reader.scales(group) for group in range(terms.groups)]
        offsets = [reader.offsets(group) for group in range(terms.offsets)]
        with cgutils.for_range(b, self._rows) as row:
            own, place = at(b, x, row.index, self._x_stride), at(b, out, row.index, GROUP)
            value = g.read(b, place, g.FLOATS)
            for group, scale in enumerate(scales):
                planes = (self._sums[panel, group, plane] for plane in range(terms.planes))
                low, *high = (b.load(at(b, plane, row.index)) for plane in planes)
                total = b.add(low, b.shl(high[0], g.words(8))) if high else low
                value = self.add_scaled(value, total, scale, own)
                if group == 0:
                    value = self.add_offsets(value, offsets, own)
            g.write(b, place, value)


tiled_dots = inner_loop(_TiledDots)
