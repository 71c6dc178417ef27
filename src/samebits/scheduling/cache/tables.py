"""Gives sequences their blocks and states, and shares those that hold the same prefix."""

import bisect
import itertools
from array import array
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from ...util.integers import ceil_div
from ..sequence import Sequence, Span
from .kinds import SLID_OUT, FullGroup, Hit, Window, WindowGroup
from .pool import BlockPool
from .scores import ScoreIndex
from .states import StateGroup

GroupLookup = Callable[[FullGroup, int], int | None]


class Prefix(NamedTuple):
    """Where a waiting sequence would start."""

    cached: int  # positions that the prefix cache gives
    start: int  # more, if it has a snapshot that reaches further
    hits: dict[Window, list[int]]  # the cached blocks that each group needs from `start` on
    junction: int  # as far as blocks are cached. It is past `cached` if there is no state there.


class BlockTables:
    """A sequence's tables are equally long, so it lacks the same count of blocks in each group."""

    def __init__(
        self,
        num_blocks: Mapping[Window, int],
        block_size: int,
        longest_chunk: int,
        states: StateGroup | None = None,
        draft_states: StateGroup | None = None,
    ) -> None:
        """A draft model manages its own states, but they go when their sequence does."""
        self.block_size, self.states, self.draft_states = block_size, states, draft_states
        self.state_groups = [group for group in (states, draft_states) if group]
        self.groups = [
            WindowGroup(count, block_size, window, longest_chunk)
            if window
            else FullGroup(count, block_size)
            for window, count in num_blocks.items()
        ]
        self.scores = ScoreIndex(max(num_blocks.values()), block_size)

    @property
    def free(self) -> int:
        """In the group that has fewest."""
        return min([group.pool.free for group in self.groups])

    @property
    def usage(self) -> float:
        """Of the fullest group, from 0 to 1."""
        return max(1 - pool.free / pool.size for pool in self._pools())

    def length(self, seq: Sequence) -> int:
        """Of each of a running sequence's tables."""
        return len(seq.tables[self.groups[0].window])

    def lacking(self, seq: Sequence, positions: int) -> int:
        return max(ceil_div(positions, self.block_size) - self.length(seq), 0)

    def grow(self, seq: Sequence, positions: int) -> None:
        for group in self.groups:
            table = seq.tables[group.window]
            while len(table) * self.block_size < positions:
                table.append(group.pool.allocate())

    def trim(self, seq: Sequence, positions: int) -> None:
        for group in self.groups:
            table = seq.tables[group.window]
            while (len(table) - 1) * self.block_size >= positions:
                group.pool.release([table.pop()])

    def reserve_states(self, spans: list[Span]) -> None:
        """Once all are admitted, so that no state is evicted from under a hit."""
        if self.states:
            for span in spans:
                self.states.reserve(span.seq.slots, span.stop)
            for span in spans:
                self.states.reserve_saves(
                    span.seq, span.seq.slots, span.stop, self.states.pool.free
                )

    def reserve_draft_states(self, span: Span, wanted: int) -> int:
        """Any draft may be the last one kept, so each needs a slot. Returns how many have one."""
        if not self.states:
            return wanted
        count = min(wanted, self.states.spare)
        for position in range(span.stop + 1, span.stop + 1 + count):
            self.states.reserve(span.seq.slots, position)
        return count

    def commit(self, seq: Sequence) -> None:
        """Follow a new computed count."""
        self.publish(seq, seq.computed)
        for group in self.groups:
            group.slide(seq)
        if self.states:
            self.states.commit(seq, seq.slots, seq.computed)

    def release(self, seq: Sequence) -> None:
        """Tail first, so that the start of a prefix is evicted last."""
        for group in self.groups:
            group.pool.release(reversed(group.held(seq)))
        if self.states:
            self.states.release(seq, seq.slots)
        if self.draft_states:
            self.draft_states.release(seq, seq.draft_slots)
        seq.tables = {}
        seq.computed = seq.draft_computed = seq.published = 0

    def forget_all(self) -> None:
        for pool in self._pools():
            pool.forget_all()
        self.scores.forget_all()

    def estimate_prefix(self, seq: Sequence) -> int:
        """About `find_prefix(seq).cached`, at the cost of what has changed since the last look.

        Prefixes come and go at their ends. A gap, such as a reset leaves, can be missed.
        """

        def is_cached(index: int) -> bool:
            return all(group.lookup(seq, index) is not None for group in self.groups)

        if seq.found is None:
            seq.found = self.find_prefix(seq).junction // self.block_size
        most = self.reusable(seq)
        count = min(seq.found, most)
        while count and not is_cached(count - 1):
            count -= 1
        while count < most and is_cached(count):
            count += 1
        seq.found = count
        return self._last_state(seq, count * self.block_size)

    def find_prefix(self, seq: Sequence, saved: int = 0) -> Prefix:
        """`saved` is how many positions a snapshot could restore."""
        junction, cached, accepting = self.longest_resumable(
            self.reusable(seq),
            lambda group, index: group.lookup(seq, index),
            partial(self._last_state, seq),
        )
        start = max(cached, saved)
        hits = {
            group.window: hit.blocks[group.first_needed(start) - group.first_needed(cached) :]
            for group, hit in accepting.items()
        }
        return Prefix(cached, start, hits, junction)

    def await_prefix(self, seq: Sequence, start: int, others: Iterable[Sequence]) -> bool:
        """Whether one of the others is between `start` and the point where `seq` parts from it,
        and will leave a state or scores there. Neither can be hit before it has landed.
        """
        if not self.states and seq.scored_top is None:
            return False
        for other in others:
            gives_scores = self.scores.will_serve(other, seq)
            if other.decoding or other.computed < start or not (self.states or gives_scores):
                continue
            most = self._before_last(seq) if gives_scores else self.reusable(seq)
            if (junction := self._shared_positions(seq, other, most)) > other.computed:
                other.junctions.add(junction)
                return True
        return False

    def fits(
        self,
        seq: Sequence,
        prefix: Prefix,
        victims: abc.Sequence[Sequence],
        urgent: abc.Sequence[Sequence],
        watermark: float,
    ) -> bool:
        """Whether, if the victims went, `seq` and the urgent could get through their known tokens
        and leave that share of each pool free.
        """
        for group in self.groups:
            promised = sum(max(group.peak(x, x.computed) - len(group.held(x)), 0) for x in urgent)
            needed = group.peak(seq, prefix.start) + promised + int(watermark * group.pool.size)
            if group.free_after(prefix.hits[group.window], victims) < needed:
                return False
        return True

    def adopt(self, seq: Sequence, prefix: Prefix) -> None:
        """It gets blocks up to the prefix's start. The caller fills those past the cached ones."""
        for group in self.groups:
            table = array("i", [SLID_OUT]) * group.first_needed(prefix.start)
            for block in prefix.hits[group.window]:
                group.pool.share(block)
                table.append(block)
            seq.tables[group.window] = table
        seq.published, seq.computed = prefix.cached // self.block_size, prefix.start
        self.grow(seq, prefix.start)
        if not self.states:
            return
        seq.junctions.add(prefix.junction)
        if prefix.start > prefix.cached:
            seq.slots.position, seq.slots.current = prefix.start, self.states.pool.allocate()
        elif prefix.cached:
            self.states.adopt(seq, seq.slots, prefix.cached)

    def publish(self, seq: Sequence, positions: int) -> None:
        """Index the full blocks below `positions` whose depths are all decided."""
        while (end := (seq.published + 1) * self.block_size) <= positions:
            if end > seq.cacheable or end > len(seq.depths):
                return
            for group in self.groups:
                if (block := seq.tables[group.window][seq.published]) != SLID_OUT:
                    group.pool.publish(block, seq.key(seq.published, self.block_size))
            seq.published += 1

    def retract(self, flying: abc.Sequence[Sequence]) -> set[Sequence]:
        """Unpublish the blocks that a failed step promised. Returns those who counted on one."""
        whole = {seq: seq.computed // self.block_size for seq in flying}
        misled: set[Sequence] = set()
        for group in self.groups:
            tables = {seq: seq.tables[group.window] for seq in flying}
            unwritten = {block for seq in flying for block in tables[seq][whole[seq] :]}
            for block in unwritten:
                group.pool.unpublish(block)
            misled.update(x for x in flying if unwritten.intersection(tables[x][: whole[x]]))
        for seq in flying:
            seq.published = min(seq.published, whole[seq])
            if self.states:
                self.states.retract(seq.slots)
            if self.draft_states:
                self.draft_states.retract(seq.draft_slots)
        return misled

    def longest_resumable(
        self, most_blocks: int, lookup: GroupLookup, last_state: Callable[[int], int]
    ) -> tuple[int, int, dict[FullGroup, Hit]]:
        """Search one store of blocks, the prefix cache or the disk, for a sequence's prefix.

        `last_state` gives the latest position, up to its argument, with any recurrent state saved.
        Returns where the stored blocks end, where the sequence can resume, and the hits there.
        """
        junction, hits = self._longest_hit(lookup, most_blocks)
        resumable = junction
        while (position := last_state(resumable)) < resumable:
            resumable, hits = self._longest_hit(lookup, position // self.block_size)
        return junction, resumable, hits

    def reusable(self, seq: Sequence) -> int:
        """How many blocks may come from the cache. Where rows are wanted, their scores must too."""
        if seq.first_wanted is None:
            return self._before_last(seq)
        known = max(seq.first_wanted // self.block_size, self.scores.gather(seq))
        return min(known, self._before_last(seq))

    def _before_last(self, seq: Sequence) -> int:
        return min(len(seq.tokens) - 1, seq.cacheable) // self.block_size

    def _pools(self) -> list[BlockPool]:
        return [x.pool for x in self.groups] + [x.pool for x in self.state_groups]

    def _last_state(self, seq: Sequence, position: int) -> int:
        return self.states.last_saved(seq, position) if self.states else position

    def _longest_hit(self, lookup: GroupLookup, boundary: int) -> tuple[int, dict[FullGroup, Hit]]:
        """The longest hit, in positions. The groups shorten it in turn, until all agree."""
        turns, accepting = itertools.cycle(self.groups), dict[FullGroup, Hit]()
        while len(accepting) < len(self.groups):
            group = next(turns)
            hit = group.longest_hit(partial(lookup, group), boundary)
            if hit.boundary < boundary:
                boundary, accepting = hit.boundary, {}
            accepting[group] = hit
        return boundary * self.block_size, accepting

    def _shared_positions(self, seq: Sequence, other: Sequence, most: int) -> int:
        """In at most so many whole blocks, which `seq` could take from the other."""
        size = self.block_size
        blocks = range(min(most, min(len(other.tokens), other.cacheable) // size))
        return size * bisect.bisect(
            blocks, False, key=lambda i: seq.key(i, size) != other.key(i, size)
        )
