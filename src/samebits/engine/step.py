"""One step: schedule, run, commit. This is the only place where a request makes progress."""

import time
from functools import partial

from ..backends.base import HostJob
from ..execution.reading import SpanResult
from ..intake.checked import ModelInfo
from ..loading.startup import EngineParts
from ..scheduling.plan import Plan
from ..scheduling.sequence import Span
from ..util.interrupts import HeldInterrupts
from .choices import Choice, Taken
from .open_requests import AnyRequest, OpenRequests
from .records import StepRecord, record_step
from .trace import TraceWriter


class Stepper:
    """Moves requests through an engine's parts. The engine's lock guards every call."""

    def __init__(
        self, parts: EngineParts, requests: OpenRequests, trace: TraceWriter | None
    ) -> None:
        self.parts, self._requests, self._trace = parts, requests, trace
        self.flying: list[Span] = []  # the spans of the step that is under way, or has failed

    def enter(self, request: AnyRequest) -> None:
        parts, snapshot = self.parts, request.take_snapshot()
        for choice in self._requests.add(request):
            if choice.sampler:
                parts.executor.add(choice.seq, choice.sampler)
            if snapshot:  # followers too, since the prompt's last block is not shared
                parts.offload.snapshots.put(choice.seq, snapshot)
        parts.scheduler.add(request.leader)
        if self._trace:
            self._trace.arrive(request.id)

    def step(self, info: ModelInfo, meanwhile: HostJob | None) -> StepRecord:
        """Run one step. After an error, nothing of the step remains but `flying`.

        While the kernels run, the host transcribes the previous step's tokens and does `meanwhile`.
        """
        parts, scheduler, executor = self.parts, self.parts.scheduler, self.parts.executor
        held = parts.grammars.late_sequences(len(scheduler.running))
        held |= parts.offload.read_ahead(scheduler)
        began = time.perf_counter()
        try:
            with HeldInterrupts():
                plan = parts.planner.plan(held, executor.runner.rows_in_flight)
            self.flying = [seq.span for seq in scheduler.running if seq.span]
            results = executor.run(
                plan.spans, plan.tiles.values(), partial(self._catch_up, meanwhile)
            )
            with HeldInterrupts():
                if timed := executor.timing(self.flying, time.perf_counter() - began):
                    parts.planner.measure(*timed)
                if self._trace:
                    self._trace.step(began, plan, results)
                accepted = sum(self._commit(result, info) for result in results)
                executor.evict_tiles(scheduler.running_and_next)
                self.flying = []
                return self._record(plan, results, accepted, time.perf_counter() - began)
        except BaseException:
            with HeldInterrupts():
                executor.clear()
                scheduler.roll_back()
            raise

    def restart_all(self) -> None:
        """Drop all computed state. Open requests keep their tokens, and compute it again."""
        parts, choices = self.parts, self._requests.choices
        parts.executor.clear()
        parts.scheduler.roll_back()
        for seq, choice in choices.items():
            parts.offload.release(seq)
            choice.restart()
        parts.scheduler.restart(choices)
        parts.scheduler.tables.forget_all()
        parts.executor.forget_tiles()

    def retire(self, choice: Choice) -> None:
        """Free all that a finished or aborted choice holds."""
        self.parts.offload.release(choice.seq)
        self.parts.scheduler.finish(choice.seq)
        self.parts.executor.release(choice.seq)
        del self._requests.choices[choice.seq]
        if choice.cursor:
            choice.cursor.rewind()

    def close(self) -> None:
        self.parts.close()
        if self._trace:
            self._trace.close()

    def _catch_up(self, meanwhile: HostJob | None) -> None:
        with HeldInterrupts():
            for span in self.flying:
                if choice := self._requests.choices.get(span.seq):
                    choice.transcribe()
        if meanwhile:
            meanwhile()

    def _commit(self, result: SpanResult, info: ModelInfo) -> int:
        """Commit a span that has landed. Returns how many of its drafts became output."""
        parts, seq = self.parts, result.span.seq
        choice = self._requests.choices.get(seq)  # None if it was aborted in flight
        if choice:
            choice.request.fingerprint = info.fingerprint_with(choice.request.checked.adapter)
        taken = choice.take(result) if choice else Taken([])
        parts.offload.landed(result.span)
        parts.scheduler.commit(result.span, taken.tokens)
        if result.drafts:
            parts.planner.record_acceptance(seq, len(result.drafts), result.accepted)
        if choice:
            request = choice.request
            if taken.has_output:
                self._requests.with_output[request.id] = request
            if taken.needs_snapshot:
                request.snapshot = parts.offload.snapshots.take(seq)
            if choice.done:
                self.retire(choice)
            elif taken.tokens:
                parts.grammars.prefetch(choice.cursor)
        return min(result.accepted, len(taken.tokens))

    def _record(
        self, plan: Plan, results: list[SpanResult], accepted: int, seconds: float
    ) -> StepRecord:
        swapped = sum(self.parts.offload.snapshots.length(seq) > 0 for seq in plan.preempted)
        free_blocks = self.parts.scheduler.tables.groups[0].pool.free
        return record_step(plan, results, accepted, swapped, free_blocks, seconds)
