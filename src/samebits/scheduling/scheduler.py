"""One token budget, spent in order of urgency. `docs/scheduling.md` states the rules."""

import bisect
import heapq
import itertools
from collections import deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..config import EngineConfig
from .cache.tables import BlockTables, Prefix
from .sequence import Sequence, Span


class SwapStore(Protocol):
    """Keeps the computed positions of preempted sequences, where it has room."""

    def save(self, seq: Sequence) -> None: ...

    def length(self, seq: Sequence) -> int:
        """How many positions are saved."""

    def restore(self, seq: Sequence, cached: int) -> None:
        """Write the saved positions from `cached` on into its blocks, and drop them."""

    def drop(self, seq: Sequence) -> None: ...


class Limits(NamedTuple):
    budget: int
    threshold: int = 0  # the most tokens for one sequence; 0 is no limit
    reserved: int = 0  # the part of the budget that is kept for decoding sequences


@dataclass
class Plan:
    budget: int  # tokens left to grant
    threshold: int
    reserved: int
    spans: list[Span] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    admitted: set[Sequence] = field(default_factory=set)
    admitting: bool = True
    claimed: bool = False  # somebody waits for a victim in flight, and has first claim on blocks

    def room(self, seq: Sequence) -> int:
        return min(self.budget - (0 if seq.decoding else self.reserved), self.threshold)


class Scheduler:
    def __init__(
        self, config: EngineConfig, tables: BlockTables, swap: SwapStore | None = None
    ) -> None:
        self.config, self.tables, self.swap = config, tables, swap
        self.max_seqs = min([config.most_seqs, *(x.max_seqs for x in tables.state_groups)])
        self.running: list[Sequence] = []  # by urgency, then by admission
        self._waiting: list[tuple[int, int, Sequence]] = []  # a heap; may hold finished ones
        self._arrivals = itertools.count()
        self._padded: list[Sequence] = []  # those that may hold lookahead slots

    def add(self, seq: Sequence) -> None:
        for choice in (seq, *seq.followers):
            choice.arrival = next(self._arrivals)
        self._enqueue(seq)

    def has_work(self) -> bool:
        return bool(self.running) or self._head() is not None

    def next_waiting(self, count: int) -> list[tuple[Sequence, int]]:
        """The first in line that could get a slot, each with the position it would start from."""
        entries: list[tuple[int, int, Sequence]] = []
        while len(entries) < count and (head := self._head()):
            displaces = self.running and head.priority < self.running[-1].priority
            if len(self.running) + len(entries) >= self.max_seqs and not displaces:
                break
            entries.append(heapq.heappop(self._waiting))
        for entry in entries:
            heapq.heappush(self._waiting, entry)
        return [(x, max(self.tables.estimate_prefix(x), self._saved(x))) for *_, x in entries]

    def schedule(
        self,
        limits: Limits,
        drafts: Mapping[Sequence, int] | None = None,
        held: Container[Sequence] = (),
    ) -> Plan:
        """`drafts` says how many tokens decoding sequences would like to draft.

        Those that are `held` keep their place, and sit this step out.
        """
        self._take_back_lookahead()
        plan = Plan(limits.budget, limits.threshold or 2**31, limits.reserved)
        unplanned = deque(self.running)  # victims come only from here, so no grant is withdrawn
        while plan.budget > 0:
            head = self._head() if plan.admitting else None
            if unplanned and (head is None or unplanned[0].priority <= head.priority):
                if (seq := unplanned.popleft()) not in held:
                    self._continue(seq, unplanned, plan)
            elif head is not None and head not in held:
                self._admit(head, unplanned, plan)
            elif unplanned:
                plan.admitting = False
            else:
                break
        if head := self._head():  # the budget may have run out before its turn
            self.tables.await_state(head, 0, self.running)
        self.tables.reserve_states(plan.spans)
        if self.config.speculative_config:
            self._look_ahead(
                plan, drafts or {}, self.config.speculative_config.num_speculative_tokens
            )
        return plan

    def commit(self, span: Span, tokens: Iterable[tuple[int, int]] = ()) -> None:
        """Record that a span has landed, with the (token, depth) pairs that it produced."""
        seq = span.seq
        seq.span, seq.computed = None, span.stop
        for token, depth in tokens:
            seq.computed, seq.decoding = len(seq.tokens), True
            seq.append(token, depth)
        if seq.draft_computed > seq.computed:
            seq.draft_computed = seq.computed
        if seq.unscored is not None:
            seq.unscored = max(seq.unscored, span.stop) if span.stop < seq.prompt_len else None
        self.tables.commit(seq)
        if seq.followers and seq.computed >= seq.prompt_len:
            for follower in seq.followers:
                self._enqueue(follower)
            seq.followers = []
        if seq.finished:
            self.finish(seq)

    def finish(self, seq: Sequence) -> None:
        """Remove a sequence. One in flight goes when it lands, as others may share its blocks."""
        seq.finished = True
        if seq.span is None:
            if seq.tables:
                self.running.remove(seq)
                self.tables.release(seq)
            if self.swap:
                self.swap.drop(seq)

    def roll_back(self) -> None:
        """Forget all spans in flight, after a step has failed."""
        flying = [seq for seq in self.running if seq.span]
        misled = self.tables.retract(flying)
        for seq in flying:
            seq.span, seq.draft_computed = None, min(seq.draft_computed, seq.computed)
            if seq.finished:
                self.finish(seq)
            elif seq in misled:
                self._requeue(seq)

    def _continue(self, seq: Sequence, unplanned: deque[Sequence], plan: Plan) -> None:
        if seq.span or (room := plan.room(seq)) <= 0:
            return
        stop = min(len(seq.tokens), seq.computed + room)
        while (lacking := self.tables.lacking(seq, stop)) and (
            plan.claimed or lacking > self.tables.free
        ):
            if plan.claimed:
                return
            victim = unplanned.pop() if unplanned else seq
            self._preempt(victim, plan)
            if victim is seq:
                return
        self._grant(seq, stop, plan)

    def _admit(self, seq: Sequence, unplanned: deque[Sequence], plan: Plan) -> None:
        prefix = self.tables.find_prefix(seq, self._saved(seq))
        as_urgent = itertools.takewhile(lambda x: x.priority <= seq.priority, self.running)
        if self.tables.await_state(seq, prefix.start, as_urgent):
            plan.admitting = False
            return
        stop = min(len(seq.tokens), prefix.start + plan.room(seq))
        affordable = stop == len(seq.tokens) or (
            stop > prefix.start and self.config.enable_chunked_prefill
        )
        victims = self._count_victims(seq, prefix, unplanned) if affordable else None
        if victims is None:
            plan.admitting = False
            return
        for _ in range(victims):
            self._preempt(unplanned.pop(), plan)
        if plan.claimed:
            return

        heapq.heappop(self._waiting)  # still the head, because its victims are less urgent
        bisect.insort_right(self.running, seq, key=lambda other: other.priority)
        self.tables.adopt(seq, prefix)
        if seq.cached is None:
            seq.cached = prefix.cached
        if self.swap and self.swap.length(seq):
            self.swap.restore(seq, prefix.cached)
        plan.admitted.add(seq)
        self._grant(seq, stop, plan)

    def _saved(self, seq: Sequence) -> int:
        return self.swap.length(seq) if self.swap else 0

    def _count_victims(
        self, seq: Sequence, prefix: Prefix, unplanned: deque[Sequence]
    ) -> int | None:
        """How many of the least urgent must go for `seq` to enter, or None if it cannot."""
        urgent = list(itertools.takewhile(lambda x: x.priority < seq.priority, self.running))
        candidates = list(reversed(unplanned))  # all strictly less urgent, or they had come first

        def fits(count: int) -> bool:
            staying = len(self.running) - count
            watermark = self.config.watermark if staying else 0
            return staying < self.max_seqs and self.tables.fits(
                seq, prefix, candidates[:count], urgent, watermark
            )

        count = 0 if fits(0) else bisect.bisect_left(range(len(candidates) + 1), True, 1, key=fits)
        return count if count <= len(candidates) else None

    def _grant(self, seq: Sequence, stop: int, plan: Plan) -> None:
        self.tables.grow(seq, stop)
        # Published before they are written, for sequences admitted later in this very step.
        # A shared KV layer is overwritten in every loop, so there it is final only at commit.
        if self.config.kv_layout != "shared":
            self.tables.publish(seq, stop)
        seq.span = Span(seq, seq.computed, stop)
        plan.spans.append(seq.span)
        plan.budget -= stop - seq.computed
        if seq.decoding and plan.reserved:
            plan.reserved -= 1

    def _look_ahead(self, plan: Plan, drafts: Mapping[Sequence, int], most: int) -> None:
        """Hand out what everybody has left over, so that speculation delays nobody.

        A later prefill chunk gets nothing: drafts are made only in decode, in that step's slots.
        """
        for index, span in enumerate(plan.spans):
            seq = span.seq
            if seq in plan.admitted:
                wanted = min(most, (self.config.max_model_len or 2**31) - span.stop)
            else:
                wanted = min(drafts.get(seq, 0), plan.budget, plan.threshold - 1)
            blocks = self.tables.length(seq) + (0 if plan.claimed else self.tables.free)
            slots = min(wanted, blocks * self.tables.block_size - span.stop)
            if seq not in plan.admitted:
                slots = self.tables.reserve_draft_states(span, slots)
            if slots:
                self.tables.grow(seq, span.stop + slots)
                self._padded.append(seq)
                count = 0 if seq in plan.admitted else slots
                seq.span = plan.spans[index] = span._replace(drafts=count, lookahead=slots)
                plan.budget -= count

    def _take_back_lookahead(self) -> None:
        for seq in self._padded:
            if seq.tables:
                self.tables.trim(seq, seq.span.stop + seq.span.drafts if seq.span else seq.computed)
        self._padded = [seq for seq in self._padded if seq.span and seq.span.drafts]

    def _preempt(self, victim: Sequence, plan: Plan) -> None:
        plan.admitting = False
        if victim.span:  # it is chosen again once it has landed
            plan.claimed = True
            return
        if self.swap:
            self.swap.save(victim)
        self._requeue(victim)
        plan.preempted.append(victim)

    def _requeue(self, seq: Sequence) -> None:
        self.running.remove(seq)
        self.tables.release(seq)
        seq.decoding = False
        self._enqueue(seq)

    def _enqueue(self, seq: Sequence) -> None:
        heapq.heappush(self._waiting, (seq.priority, seq.arrival, seq))

    def _head(self) -> Sequence | None:
        while self._waiting and self._waiting[0][2].finished:
            heapq.heappop(self._waiting)
        return self._waiting[0][2] if self._waiting else None
