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

    cached: int  # positions that the prefix cache supplies
    start: int  # past `cached` if a snapshot reaches further
    hits: dict[Window, list[int]]  # the cached blocks that each group needs from `start` on
    junction: int  # the end of the cached blocks; past `cached` if no state is saved there


class BlockTables:
    """The block tables of all sequences.

    A sequence's tables are equally long in every cache group.
    """

    def __init__(
        self,
        num_blocks: Mapping[Window, int],
        block_size: int,
        longest_chunk: int,
        states: StateGroup | None = None,
        draft_states: StateGroup | None = None,
    ) -> None:
        """`draft_states` belong to a draft model, and are only freed here, with their sequence."""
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
        """The free blocks of the cache group that has fewest."""
        return min([group.pool.free for group in self.groups])

    @property
    def usage(self) -> float:
        """The share of the fullest pool that is in use, from 0 to 1."""
        return max(1 - pool.free / pool.size for pool in self._pools())

    def length(self, seq: Sequence) -> int:
        """The length of each of a running sequence's block tables."""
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
        """Reserve the state slots that spans will write.

        Call this after all admissions, so that no hit's state is evicted.
        """
        if self.states:
            for span in spans:
                self.states.reserve(span.seq.slots, span.stop)
            for span in spans:
                self.states.reserve_saves(
                    span.seq, span.seq.slots, span.stop, self.states.pool.free
                )

    def reserve_draft_states(self, span: Span, wanted: int) -> int:
        """Reserve a state slot for each draft, since any draft may be the last one kept.

        Returns how many drafts got a slot.
        """
        if not self.states:
            return wanted
        count = min(wanted, self.states.spare)
        for position in range(span.stop + 1, span.stop + 1 + count):
            self.states.reserve(span.seq.slots, position)
        return count

    def commit(self, seq: Sequence) -> None:
        """Update a sequence's blocks and states after its computed count has advanced."""
        self.publish(seq, seq.computed)
        for group in self.groups:
            group.slide(seq)
        if self.states:
            self.states.commit(seq, seq.slots, seq.computed)

    def release(self, seq: Sequence) -> None:
        """Release a sequence's blocks, last first, so that the start of a prefix is
        evicted last.
        """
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
        """A cheap estimate of `find_prefix(seq).cached`, which checks only what changed since the
        last call. Prefixes grow and shrink at their ends, so a gap, such as a reset leaves, can be
        missed.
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
        """Find where a waiting sequence would start.

        `saved` is how many positions a snapshot could restore.
        """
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
        """Whether `seq` should wait for another sequence that is still computing their shared
        prefix. The other sequence will leave a state or scores there, and neither can be hit before
        it lands.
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
        """Whether `seq` and the `urgent` sequences could compute their known tokens if the victims
        were preempted, and leave the watermark free.
        """
        for group in self.groups:
            promised = sum(max(group.peak(x, x.computed) - len(group.held(x)), 0) for x in urgent)
            needed = group.peak(seq, prefix.start) + promised + int(watermark * group.pool.size)
            if group.free_after(prefix.hits[group.window], victims) < needed:
                return False
        return True

    def adopt(self, seq: Sequence, prefix: Prefix) -> None:
        """Give a sequence its blocks up to the prefix's start.

        The caller fills the blocks past the cached ones.
        """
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
        """Unpublish the blocks that a failed step promised.

        Returns the sequences that hit any of them.
        """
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
        """How many blocks may come from the cache.

        A block whose rows are wanted needs cached scores too.
        """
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
        """How many leading positions `seq` shares with `other`, in at most `most` whole blocks."""
        size = self.block_size
        blocks = range(min(most, min(len(other.tokens), other.cacheable) // size))
        return size * bisect.bisect(
            blocks, False, key=lambda i: seq.key(i, size) != other.key(i, size)
        )
