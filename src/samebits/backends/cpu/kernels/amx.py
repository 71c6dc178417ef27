"""The inner loop of quantised products on Intel's tile registers (AMX).

Only a block's integer sums come from the tiles, and those are exact. The chain over the blocks is
that of `dots.py`. A tile multiplies bytes, so 16-bit activations go in two planes: their low bytes
meet one copy of the weights, and their high bytes another.
"""

import ctypes
import functools
import itertools
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ...blocks import BLOCK
from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
from ..runtime.memory import GROUP
from .chain import PANELS, Prefetcher, at, call_outlined
from .dots import Dots, activation_words

ROWS = 16  # the rows of a tile register
TILED = "+tiled"  # a suffix to a format's name that selects these instructions
LINE = 64  # the bytes in a row of a tile register
X_TILE, WEIGHT_TILES, SUM_TILES = 0, (1, 2), (3, 4, 5, 6)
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


@intrinsic
def tiled_dots(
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
    """The form of `dots` for up to 16 rows."""
    size, name = types.int64, weights.stored

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        call_outlined(b, f"dots_{name}", args, lambda b, *a: _TiledDots(context, b, name).emit(*a))

    return types.void(x, size, size, weights, size, size, out, ahead, size), emit


class _TiledDots(Dots):
    def __init__(self, context: Any, b: Builder, name: str) -> None:
        super().__init__(context, b, name)
        self.lanes, self._tiles = LANES, Tiles(b)
        self._groups = range(BLOCK // self.form.group)
        self._depth = self.words // len(self._groups)  # words in a group
        # An instruction's name says whether the activations, and then the weights, are signed.
        self._planes = ("tdpbusd", "tdpbssd") if self.form.bits == 8 else ("tdpbsud",)
        self._codes = self._tile_memory()
        self._sums = self._tile_memory()

    def emit(self, *args: Value) -> None:
        x, x_stride, rows, weights, gap, blocks, out, ahead, pace = args
        b, self.prefetch = self.b, Prefetcher(self.b, ahead, pace)
        shapes = {X_TILE: (rows, 4 * self._depth)}
        shapes |= dict.fromkeys(WEIGHT_TILES, (g.I64(self._depth), LINE))
        self._tiles.configure(shapes | dict.fromkeys(SUM_TILES, (rows, LINE)))
        with cgutils.for_range(b, b.mul(rows, g.I64(PANELS))) as vector:
            g.write(b, at(b, out, vector.index, LANES), g.floats(0.0))

        def readers(block: Value) -> list[Any]:
            return [self.reader(weights, gap, block, g.I64(i)) for i in range(0, GROUP, LANES)]

        # A tile reads and writes memory slowly after other instructions have, so the next block's
        # codes are laid out between the tiles' work and the use of their sums.
        self._lay_out(readers(g.I64(0)))
        with cgutils.for_range(b, blocks) as block:
            first = at(b, x, block.index, activation_words(self.form))
            self._sum_block(first, b.mul(x_stride, g.I64(4)))
            with b.if_then(b.icmp_signed("<", following := b.add(block.index, g.I64(1)), blocks)):
                self._lay_out(readers(following))
            for group in self._groups:
                factors = [self.factors(reader, group) for reader in readers(block.index)]
                with cgutils.for_range(b, rows) as row:
                    for panel in range(PANELS):
                        total, place = (
                            self._total(group, panel, row.index),
                            at(b, out, panel * LANES),
                        )
                        row_x = at(b, first, row.index, x_stride)
                        self.add_scaled(
                            total, row_x, factors[panel], at(b, place, row.index, GROUP)
                        )
        self._tiles.emit("tilerelease")
        b.ret_void()

    def _tile_memory(self) -> dict[tuple[int, ...], Value]:
        """Room for a tile for each group, panel and plane."""
        keys = itertools.product(self._groups, range(PANELS), range(len(self._planes)))
        return {key: cgutils.alloca_once(self.b, g.WORDS, ROWS) for key in keys}

    def _lay_out(self, readers: list[Any]) -> None:
        b = self.b
        for word in range(self.words):
            self.prefetch_for(word, GROUP)
            group, line = divmod(word, self._depth)
            for panel, reader in enumerate(readers):
                planes = [codes := reader.word(word)]
                if self.form.bits == 8:
                    low = b.and_(codes, g.every(codes.type, 0xFF))
                    planes = [low, b.shl(codes, g.every(codes.type, 8))]
                for plane, values in enumerate(planes):
                    g.write(b, at(b, self._codes[group, panel, plane], line), values)

    def _sum_block(self, x: Value, stride: Value) -> None:
        tiles, line = self._tiles, g.I64(LINE)
        turns = itertools.cycle(zip(2 * WEIGHT_TILES, SUM_TILES, strict=True))
        for group in self._groups:
            tiles.move("tileloadd64", X_TILE, at(self.b, x, group * self._depth), stride)
            for panel, (plane, product) in itertools.product(
                range(PANELS), enumerate(self._planes)
            ):
                weight_tile, sum_tile = next(turns)
                tiles.move("tileloadd64", weight_tile, self._codes[group, panel, plane], line)
                tiles.emit("tilezero", g.I8(sum_tile))
                tiles.emit(product, *map(g.I8, (sum_tile, X_TILE, weight_tile)))
                tiles.move("tilestored64", sum_tile, self._sums[group, panel, plane], line)

    def _total(self, group: int, panel: int, row: Value) -> Value:
        b, planes = self.b, range(len(self._planes))
        low, *high = (b.load(at(b, self._sums[group, panel, plane], row)) for plane in planes)
        return b.add(low, b.shl(high[0], g.words(8))) if high else low
