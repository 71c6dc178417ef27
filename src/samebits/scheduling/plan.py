"""A step's limits, and the plan that spends them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .sequence import Sequence, Span, Tile

UNLIMITED = 2**31


class Limits(NamedTuple):
    budget: int
    threshold: int = 0  # the most tokens for one sequence; 0 is no limit
    reserved: int = 0  # the part of the budget that is kept for decoding sequences
    encoder_budget: int | None = None  # in tile tokens; by default, the same as the budget


@dataclass(kw_only=True)
class Plan:
    budget: int  # tokens left to grant
    threshold: int
    reserved: int
    encoder_budget: int
    share: int = UNLIMITED  # the most tokens for one prefill
    partials_left: int = UNLIMITED  # prefills that may still be left part-way
    long_partials_left: int = UNLIMITED

    spans: list[Span] = field(default_factory=list)
    tiles: dict[bytes, Tile] = field(default_factory=dict)  # to encode first, by digest
    preempted: list[Sequence] = field(default_factory=list)
    admitted: set[Sequence] = field(default_factory=set)
    admitting: bool = True
    # Whether a victim is still in flight, so that nobody else may take free blocks.
    preemption_pending: bool = False
    overdrawn: bool = False  # an image that must run whole has gone past the budget

    def room(self, seq: Sequence) -> int:
        if seq.decoding:
            return min(self.budget, self.threshold)
        return min(self.budget - self.reserved, self.threshold, self.share)

    def may_stop_at(self, seq: Sequence, stop: int) -> bool:
        if stop == len(seq.tokens):
            return True
        return self.partials_left > 0 and (self.long_partials_left > 0 or not seq.is_long)

    def count_if_partial(self, seq: Sequence, stop: int) -> None:
        if stop < len(seq.tokens):
            self.partials_left -= 1
            if seq.is_long:
                self.long_partials_left -= 1

    def encode(self, tiles: list[Tile]) -> None:
        for tile in tiles:
            self.tiles[tile.digest] = tile
            self.encoder_budget -= tile.length

    def spend(self, span: Span) -> None:
        self.spans.append(span)
        rows = span.stop - span.start
        if span.seq.decoding and self.reserved:
            self.reserved -= 1
        elif not span.seq.decoding and rows > self.budget - self.reserved:
            self.overdrawn, self.budget = True, self.reserved + rows
        self.budget -= rows
