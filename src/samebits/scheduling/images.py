"""Decides how far a span can go through a prompt's images, and which tiles must be
encoded first.
"""

from collections.abc import Container
from typing import NamedTuple

from ..config import EngineConfig
from .plan import Plan
from .sequence import Sequence, Tile


class Reach(NamedTuple):
    stop: int
    tiles: list[Tile]  # tiles to encode; in an unchunked image they may lie past `stop`


class ImageRules:
    def __init__(self, config: EngineConfig, encoded: Container[bytes]) -> None:
        """`encoded` has the digests of the tiles in the encoder's cache."""
        self._whole, self._paced = config.disable_chunked_mm_input, config.paced
        self._encoded = encoded

    def unencoded(self, seq: Sequence, start: int) -> list[Tile]:
        return [x for x in seq.tiles if x.stop > start and x.digest not in self._encoded]

    def reach(self, seq: Sequence, start: int, stop: int, plan: Plan) -> Reach:
        if not self._whole:
            return self._within_budget(seq, start, stop, plan)
        opening = next((x.image for x in seq.tiles if start in x.image), range(0))
        stop, tiles = self._within_budget(seq, start, max(stop, opening.stop), plan)
        if cut := next((x.image for x in seq.tiles if stop in x.image), None):
            stop = max(cut.start, start)
        # Pacing only aims at a step's length, so there one image may exceed the budget.
        may_overdraw = self._paced and not plan.overdrawn
        if stop - start > plan.budget - plan.reserved and not may_overdraw:
            stop = start
        return Reach(stop, tiles)

    def _within_budget(self, seq: Sequence, start: int, stop: int, plan: Plan) -> Reach:
        """The span's reach, up to the first tile that the encoder budget cannot pay for.

        Every step can pay for one tile.
        """
        wanted: dict[bytes, Tile] = {}
        budget = plan.encoder_budget
        for tile in self.unencoded(seq, start):
            if tile.start >= stop:
                break
            if tile.digest in plan.tiles or tile.digest in wanted:
                continue
            if tile.length > budget and (plan.tiles or wanted):
                stop = max(tile.start, start)
                break
            wanted[tile.digest] = tile
            budget -= tile.length
        return Reach(stop, list(wanted.values()))
