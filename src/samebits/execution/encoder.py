"""Runs a model's image encoder a tile at a time, and keeps the rows that it makes."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np
from PIL import Image

from ..backends.base import Backend, CacheSpec, Stage
from ..backends.specs import Adapter, Array, Tensor
from ..layers.model import Tower
from ..media.pictures import Picture
from ..media.tilers import Tiler
from ..scheduling.sequence import Sequence, Span, Tile
from ..util.integers import ceil_div
from .flight import Flight, Part, adapted_rows, make_batch
from .model_trace import TowerTrace

BLOCK_SIZE = 64  # tokens in a block of the encoder's private KV cache
OPEN_PICTURES = 4  # how many pictures keep their cut tiles in memory


class ImageEncoder:
    def __init__(
        self,
        tower: Tower,
        tiler: Tiler,
        backend: Backend,
        capacity: int,
        adapters: Mapping[bytes, Adapter],
    ) -> None:
        """`capacity` is how many tokens of encoded tiles stay cached."""
        self._tower, self._tiler, self._backend = tower, tiler, backend
        self._trace, self._adapters = TowerTrace(tower), adapters
        self._project = backend.stage(self._trace.project, {})
        self._body: Stage | None = None
        self._blocks = 0  # blocks in the body's current KV cache
        # Each tile's rows, as [result of the tower, row, column]. The least recently used is first.
        self.encoded: OrderedDict[bytes, Array] = OrderedDict()
        self._capacity, self._held = capacity, 0

        @lru_cache(OPEN_PICTURES)
        def tiles_of(picture: Picture) -> list[Image.Image]:
            return tiler.cut(picture.decode())

        self._tiles_of = tiles_of

    def encode(self, tile: Tile) -> None:
        tower, backend = self._tower, self._backend
        patches, coordinates = self._tiler.patches(self._tiles_of(tile.picture)[tile.index])
        adapter = self._adapters[tile.adapter] if tile.adapter else None
        squares = [
            backend.upload(backend.download(x, tower.hidden).reshape(tile.length, -1))
            for x in self._run_body(patches, coordinates, adapter)
        ]
        results = self._project(adapted_rows([adapter] * tile.length), *squares)
        width = self._trace.project.outputs[0].width
        self.encoded[tile.digest] = np.stack([backend.download(x, width) for x in results])
        self._held += tile.length

    def overlay_for(self, span: Span) -> list[tuple[int, list[Tensor]]]:
        """The image rows that replace the prelude's in a span, each with its first row's index."""
        overlay = []
        for tile in span.seq.tiles:
            start, stop = max(tile.start, span.start), min(tile.stop, span.stop)
            if start < stop:
                self.encoded.move_to_end(tile.digest)
                results = self.encoded[tile.digest][:, start - tile.start : stop - tile.start]
                overlay.append((start - span.start, [self._backend.upload(x) for x in results]))
        return overlay

    def evict(self, seqs: Iterable[Sequence]) -> None:
        """Evict tiles down to the capacity, except the tiles that these sequences still need."""
        if self._held <= self._capacity:
            return
        needed = {x.digest for seq in seqs for x in seq.tiles if x.stop > seq.computed}
        for digest in [digest for digest in self.encoded if digest not in needed]:
            if self._held > self._capacity:
                self._held -= self.encoded.pop(digest).shape[1]

    def forget_all(self) -> None:
        self.encoded.clear()
        self._held = 0

    def _run_body(
        self, patches: Array, coordinates: Array, adapter: Adapter | None
    ) -> Iterable[Tensor]:
        trace, backend, count = self._trace.body, self._backend, len(patches)
        [group], blocks = trace.kv_layers, ceil_div(count, BLOCK_SIZE)
        if not self._body or blocks > self._blocks:
            spec = CacheSpec.of(group, 1, BLOCK_SIZE, np.dtype(np.float32))
            self._body = backend.stage(trace, {group: backend.cache(spec, blocks)})
            self._blocks = blocks
        flight = Flight(
            tokens=[0] * count,
            start=0,
            tables={None: array("i", range(blocks))},
            depths=[1] * count,
            first_wanted=0,
            adapter=adapter,
            locate=lambda positions: coordinates,
        )
        batch = make_batch(trace.columns, [Part(flight, flight.rows, {group: 0})])
        inputs = (patches, self._tower.position_rows(coordinates))
        return self._body(batch, *map(backend.upload, inputs))


def locate(tiles: tuple[Tile, ...], positions: Array) -> Array:
    """The time, row and column of each position. Text counts on from a tile's farthest corner."""
    coordinates, saved = np.tile(positions, (3, 1)), 0
    for tile in tiles:
        if tile.start > positions[-1]:
            break
        if tile.stop > positions[0]:
            inside = (positions >= tile.start) & (positions < tile.stop)
            rows, columns = np.divmod(positions[inside] - tile.start, tile.grid[1])
            coordinates[:, inside] = np.stack([0 * rows, rows, columns]) + tile.start - saved
        shortening = tile.length - max(tile.grid)
        coordinates[:, positions >= tile.stop] -= shortening
        saved += shortening
    return coordinates
