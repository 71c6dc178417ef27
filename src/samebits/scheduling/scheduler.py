"""The scheduler: it spends one token budget in order of urgency.

`docs/scheduling.md` has the rules.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Container, Iterable, Mapping
from typing import Protocol

from ..config import EngineConfig
from .cache.tables import BlockTables, Prefix
from .images import ImageRules, Reach
from .partials import PartialPrefills, Throttle, fair_share
from .plan import UNLIMITED, Limits, Plan
from .sequence import Sequence, Span
from .waiting import WaitingQueue


class SwapStore(Protocol):
    """Keeps the computed positions of preempted sequences, where it has room."""

    def save(self, seq: Sequence) -> None: ...

    def length(self, seq: Sequence) -> int:
        """How many of a sequence's positions are saved."""

    def restore(self, seq: Sequence, cached: int) -> None:
        """Write a sequence's saved positions from `cached` on into its blocks, and drop the saved
        copy.
        """

    def drop(self, seq: Sequence) -> None: ...


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        tables: BlockTables,
        swap: SwapStore | None = None,
        encoded_tiles: Container[bytes] = (),
    ) -> None:
        self.config, self.tables, self.swap = config, tables, swap
        self.max_seqs = min([config.most_seqs, *(x.max_seqs for x in tables.state_groups)])
        self.running: list[Sequence] = []  # by urgency, then by admission
        self.waiting = WaitingQueue()
        self.images = ImageRules(config, encoded_tiles)
        self._partials = PartialPrefills(config)
        self._throttle = Throttle(config.prefill_schedule_interval)
        self._arrivals = itertools.count()
        self._padded: list[Sequence] = []  # sequences that may hold lookahead slots

    def add(self, seq: Sequence) -> None:
        for choice in (seq, *seq.followers):
            choice.arrival = next(self._arrivals)
        self._enqueue(seq)

    def running_and_next(self) -> list[Sequence]:
        """The running sequences, and the waiting ones that would start next."""
        heads = (self.waiting.head(), self.waiting.head(with_long=False))
        return [*self.running, *filter(None, heads)]

    def has_work(self) -> bool:
        return bool(self.running) or self.waiting.head() is not None

    def next_waiting(self, count: int) -> list[tuple[Sequence, int]]:
        """The first waiting sequences that could get a slot, each with the position that it would
        start from.
        """
        seqs: list[Sequence] = []
        long_places = self._partials.most_long
        if self._partials.limited:
            long_places -= sum(seq.is_long and not seq.decoding for seq in self.running)
        while len(seqs) < count and (head := self.waiting.head(with_long=long_places > 0)):
            displaces = self.running and head.priority < self.running[-1].priority
            if len(self.running) + len(seqs) >= self.max_seqs and not displaces:
                break
            self.waiting.pop(head)
            seqs.append(head)
            if head.is_long:
                long_places -= 1
        for seq in seqs:
            self.waiting.push(seq)
        return [(seq, self._estimate_start(seq)) for seq in seqs]

    def schedule(
        self,
        limits: Limits,
        drafts: Mapping[Sequence, int] | None = None,
        held: Container[Sequence] = (),
    ) -> Plan:
        """Plan one step.

        `drafts` says how many tokens each decoding sequence would like to draft. `held` sequences
        keep their place, but get no span.
        """
        self._take_back_lookahead()
        prefills = self._throttle.is_open(self.running)
        plan = self._open_plan(limits, prefills)
        unplanned = deque(self.running)  # victims come only from here, so no grant is withdrawn
        while plan.budget > 0:
            head = self.waiting.head(plan.long_partials_left > 0) if plan.admitting else None
            if unplanned and (head is None or unplanned[0].priority <= head.priority):
                if (seq := unplanned.popleft()) not in held:
                    self._continue(seq, unplanned, plan)
            elif head is not None and head not in held:
                self._admit(head, unplanned, plan)
            elif unplanned:
                plan.admitting = False
            else:
                break
        if head := self.waiting.head():  # the budget may have run out before its turn
            self.tables.await_prefix(head, 0, self.running)
        self._throttle.advance(prefills, left_waiting=head is not None)
        self.tables.reserve_states(plan.spans)
        if speculation := self.config.speculation:
            self._look_ahead(plan, drafts or {}, speculation.num_speculative_tokens)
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
        if span.stop >= seq.prompt_len:
            seq.first_wanted, seq.scored_top, seq.scored = None, None, []
        elif seq.first_wanted is not None:
            seq.first_wanted = max(seq.first_wanted, span.stop)
        self.tables.commit(seq)
        if seq.followers and seq.computed >= seq.prompt_len:
            for follower in seq.followers:
                self._enqueue(follower)
            seq.followers = []
        if seq.finished:
            self.finish(seq)

    def finish(self, seq: Sequence) -> None:
        """Remove a sequence.

        If it is in flight, it is removed when it lands, since others may share its blocks.
        """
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

    def restart(self, seqs: Iterable[Sequence]) -> None:
        """Make every open sequence wait, with nothing computed. No span may be in flight."""
        for seq in list(self.running):
            self._requeue(seq)
        for seq in seqs:
            seq.found, seq.scored = None, []
            if self.swap:
                self.swap.drop(seq)

    def _open_plan(self, limits: Limits, prefills: bool) -> Plan:
        budget, encoder_budget = limits.budget, limits.encoder_budget
        plan = Plan(
            budget=budget,
            threshold=limits.threshold or UNLIMITED,
            reserved=limits.reserved,
            encoder_budget=budget if encoder_budget is None else encoder_budget,
            partials_left=self._partials.most,
            long_partials_left=self._partials.most_long,
        )
        if not prefills:
            plan.share, plan.admitting = 0, False
        elif self._partials.limited:
            # Sequences that overtook a long prompt come after it in the order, so their decode
            # tokens are reserved.
            decodes = sum(seq.decoding and not seq.span for seq in self.running)
            plan.reserved = max(plan.reserved, decodes)
            plan.share = self._fair_share(plan)
        return plan

    def _fair_share(self, plan: Plan) -> int:
        """The most tokens for one prefill.

        Without this cap the first prompt would take the whole budget.
        """
        starts = [(seq, seq.computed) for seq in self.running if not seq.decoding]
        for seq, start in self.next_waiting(self._partials.sharers - len(starts)):
            if not self.tables.fits(seq, self.tables.find_prefix(seq), (), self.running, 0):
                break
            starts.append((seq, start))
        lengths = [min(len(seq.tokens) - start, plan.threshold) for seq, start in starts]
        return fair_share(lengths, plan.budget - plan.reserved)

    def _reach(self, seq: Sequence, start: int, plan: Plan) -> Reach:
        stop = min(len(seq.tokens), start + max(plan.room(seq), 0))
        if stop < len(seq.tokens) and not self.config.enable_chunked_prefill:
            stop = start  # also after a failed step, which leaves a whole prompt among the running
        if seq.tiles and start < min(stop, seq.tiles[-1].stop):
            return self.images.reach(seq, start, stop, plan)
        return Reach(stop, [])

    def _continue(self, seq: Sequence, unplanned: deque[Sequence], plan: Plan) -> None:
        if seq.span:
            plan.count_if_partial(seq, seq.span.stop)
            return
        stop, tiles = self._reach(seq, seq.computed, plan)
        if not plan.may_stop_at(seq, stop):  # a more urgent prompt has taken its place
            return
        plan.count_if_partial(seq, stop)
        plan.encode(tiles)
        if stop == seq.computed:
            return
        while (lacking := self.tables.lacking(seq, stop)) and (
            plan.preemption_pending or lacking > self.tables.free
        ):
            if plan.preemption_pending:
                return
            victim = unplanned.pop() if unplanned else seq
            self._preempt(victim, plan)
            if victim is seq:
                return
        self._grant(seq, stop, plan)

    def _admit(self, seq: Sequence, unplanned: deque[Sequence], plan: Plan) -> None:
        prefix = self.tables.find_prefix(seq, self._saved(seq))
        as_urgent = itertools.takewhile(lambda x: x.priority <= seq.priority, self.running)
        if self.tables.await_prefix(seq, prefix.start, as_urgent):
            plan.admitting = False
            return
        stop, tiles = self._reach(seq, prefix.start, plan)
        may_split = self.config.enable_chunked_prefill and plan.may_stop_at(seq, stop)
        advances = stop > prefix.start or bool(tiles)
        affordable = stop == len(seq.tokens) or (may_split and advances)
        victims = self._count_victims(seq, prefix, unplanned) if affordable else None
        if victims is not None:
            plan.encode(tiles)
        if victims is None or stop == prefix.start:
            plan.admitting = False
            return
        for _ in range(victims):
            self._preempt(unplanned.pop(), plan)
        if plan.preemption_pending:
            return

        self.waiting.pop(seq)  # still the head, because its victims are less urgent
        bisect.insort_right(self.running, seq, key=lambda other: other.priority)
        self.tables.adopt(seq, prefix)
        if seq.cached is None:
            seq.cached = prefix.cached
        if self.swap and self.swap.length(seq):
            self.swap.restore(seq, prefix.cached)
        plan.admitted.add(seq)
        plan.count_if_partial(seq, stop)
        self._grant(seq, stop, plan)

    def _estimate_start(self, seq: Sequence) -> int:
        return max(self.tables.estimate_prefix(seq), self._saved(seq))

    def _saved(self, seq: Sequence) -> int:
        return self.swap.length(seq) if self.swap else 0

    def _count_victims(
        self, seq: Sequence, prefix: Prefix, unplanned: deque[Sequence]
    ) -> int | None:
        """How many of the least urgent sequences must be preempted for `seq` to enter, or None if
        it cannot.
        """
        urgent = list(itertools.takewhile(lambda x: x.priority < seq.priority, self.running))
        # All are strictly less urgent, or they were planned already.
        candidates = list(reversed(unplanned))

        def fits(count: int) -> bool:
            staying = len(self.running) - count
            watermark = self.config.watermark if staying else 0
            return (
                staying < self.max_seqs
                and self._has_adapter_place(seq, candidates[:count])
                and self.tables.fits(seq, prefix, candidates[:count], urgent, watermark)
            )

        count = 0 if fits(0) else bisect.bisect_left(range(len(candidates) + 1), True, 1, key=fits)
        return count if count <= len(candidates) else None

    def _has_adapter_place(self, seq: Sequence, victims: list[Sequence]) -> bool:
        if not seq.adapter or not self.config.max_loras:
            return True
        others = {x.adapter for x in set(self.running).difference(victims)} - {None, seq.adapter}
        return len(others) < self.config.max_loras

    def _grant(self, seq: Sequence, stop: int, plan: Plan) -> None:
        self.tables.grow(seq, stop)
        # Published before they are written, for sequences admitted later in this very step.
        # A shared KV layer is overwritten in every loop, so there it is final only at commit.
        if self.config.kv_layout != "shared":
            self.tables.publish(seq, stop)
        seq.span = Span(seq, seq.computed, stop)
        plan.spend(seq.span)

    def _look_ahead(self, plan: Plan, drafts: Mapping[Sequence, int], most: int) -> None:
        """Give leftover budget and blocks to drafts, so that speculation delays nobody.

        Later prefill chunks get none, since drafts are made only in decode.
        """
        for index, span in enumerate(plan.spans):
            seq = span.seq
            if seq in plan.admitted:
                wanted = min(most, (self.config.max_model_len or UNLIMITED) - span.stop)
            else:
                wanted = min(drafts.get(seq, 0), plan.budget, plan.threshold - 1)
            blocks = self.tables.length(seq) + (0 if plan.preemption_pending else self.tables.free)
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
            plan.preemption_pending = True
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
        if self._partials.limited:
            seq.is_long = self._partials.is_long(len(seq.tokens) - self._estimate_start(seq))
        self.waiting.push(seq)
