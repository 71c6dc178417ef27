"""Chooses each step's drafts and budget for the scheduler, and learns what steps cost."""

from collections.abc import Callable

from ..util.integers import ceil_div
from .costs import RelativeCosts, StepCosts
from .draft_lengths import DraftLengths, Offer
from .pacing import Pacer
from .plan import Limits, Plan
from .scheduler import Scheduler
from .sequence import Sequence, Span


class Planner:
    def __init__(
        self,
        scheduler: Scheduler,
        relative: RelativeCosts,
        offer: Callable[[Sequence, int], Offer] | None,
    ) -> None:
        """`offer` says what a drafter could add to a sequence."""
        self._scheduler, self._costs, config = scheduler, StepCosts(relative), scheduler.config
        self._pacer = Pacer(scheduler, self._costs) if config.paced else None
        self._budget = config.max_num_batched_tokens or max(2048, config.max_model_len or 0)
        self._lengths = None
        if offer and (options := config.speculation):
            most, adaptive = options.num_speculative_tokens, options.adaptive
            self._lengths = DraftLengths(most, adaptive, offer, self._costs)

    def plan(self, held: set[Sequence], rows_in_flight: int) -> Plan:
        if (depth := self._scheduler.config.pipeline_parallel_size) > 1:
            held = held | self._left_for_later(held, depth)
        drafts, threshold = self._drafts(held), self._scheduler.config.long_prefill_token_threshold
        if self._pacer:
            limits = self._pacer.limits(drafts)
        else:
            limits = Limits(self._budget - rows_in_flight, threshold)
        return self._scheduler.schedule(limits, drafts, held)

    def measure(self, spans: list[Span], seconds: float) -> None:
        prefilled = not all(span.seq.decoding for span in spans)
        work, rows = sum(map(self._costs.work_of, spans)), sum(span.rows for span in spans)
        self._costs.record(work, rows, seconds, prefilled)

    def record_acceptance(self, seq: Sequence, drafted: int, accepted: int) -> None:
        if self._lengths:
            self._lengths.record_acceptance(seq, drafted, accepted)

    def _left_for_later(self, held: set[Sequence], depth: int) -> set[Sequence]:
        """The decodes beyond one step's share, so that a pipeline's steps are equally large."""
        decoding = [seq for seq in self._scheduler.running if seq.decoding and seq not in held]
        ready = [seq for seq in decoding if not seq.span]
        return set(ready[ceil_div(len(decoding), depth) :])

    def _drafts(self, held: set[Sequence]) -> dict[Sequence, int]:
        if not self._lengths:
            return {}
        running = self._scheduler.running
        prefilling = not all(seq.decoding for seq in running) or self._scheduler.next_waiting(1)
        decoding = [seq for seq in running if seq.decoding and not seq.span and seq not in held]
        return self._lengths.choose(decoding, bool(prefilling))
