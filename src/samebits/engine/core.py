"""The step: schedule, run, commit."""

import contextlib
import logging
import threading
import time
from collections import abc
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ..backends.ops import Adapter
from ..execution.drafting.base import Drafter
from ..execution.executor import Executor, SpanResult
from ..execution.grammars.compiler import GrammarCompiler
from ..execution.grammars.prefetch import MaskPrefetcher
from ..execution.storage.disk import DiskTier
from ..execution.storage.snapshots import SnapshotStore
from ..outputs import PoolingRequestOutput, RequestOutput
from ..params import LoRARequest, PoolingParams, SamplingParams
from ..scheduling.draft_lengths import Offer
from ..scheduling.plan import Plan
from ..scheduling.planner import Planner
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Sequence, Span
from ..util import checks
from ..util.errors import EngineError, RequestError
from ..util.interrupts import HeldInterrupts
from .checked import Checked, CheckedPooling, ModelInfo
from .intake import Intake
from .pooling.request import PoolingRequest
from .records import Stats, StepRecord, record_step
from .request import Choice, Request, ResumeState
from .startup import Loaded
from .trace import TraceWriter

log = logging.getLogger(__name__)

AnyRequest: TypeAlias = Request | PoolingRequest
AnyOutput: TypeAlias = RequestOutput | PoolingRequestOutput


class Engine:
    """Its methods may be called from any thread; they take turns.

    `docs/python.md` names those that are public. The others serve `LLM`, the worker and the tools.
    """

    def __init__(self, loaded: Loaded) -> None:
        self.config = config = loaded.config
        self.intake, self.weights, self.adapters = loaded.intake, loaded.weights, loaded.adapters
        self.asleep: set[str] = set()  # the parts that must be woken before a step
        assert config.num_blocks
        runner, info = loaded.runner, self.info
        self.grammars = GrammarCompiler(self.intake.tokenizer, info.vocab, info.eos_ids)
        self._masks = MaskPrefetcher()
        room = config.swap_space * 2**30 if config.preemption_mode == "swap" else 0
        self._snapshots = SnapshotStore(runner, info.base_fingerprint, room)
        encoded = loaded.encoder.encoded if loaded.encoder else ()
        threshold = min(config.long_prefill_token_threshold, info.capacity)
        limits = replace(
            config, max_model_len=info.capacity, long_prefill_token_threshold=threshold
        )
        self._scheduler = Scheduler(limits, loaded.tables, self._snapshots, encoded)
        self.max_seqs = self._scheduler.max_seqs
        self._executor = Executor(runner, loaded.tables.scores, loaded.drafter, loaded.encoder)
        self.disk = None
        if loaded.directory:
            self.disk = DiskTier(
                loaded.directory, runner, loaded.tables, self._snapshots, self._executor.kept_scores
            )
            self.disk.identity = self.weights.cache_identity()
        self._requests: dict[str, AnyRequest] = {}  # until their last output has been returned
        self._choices: dict[Sequence, Choice | PoolingRequest] = {}
        offer = partial(_offer, loaded.drafter, self._choices) if loaded.drafter else None
        self._planner = Planner(self._scheduler, runner.trace.relative_costs(), offer)
        self._uncollected: dict[str, AnyRequest] = {}  # those with output that nobody has had
        self._flying: list[Span] = []  # in the step that is under way, or has failed
        self._trace = TraceWriter(config.trace_file, config) if config.trace_file else None
        self._lock = threading.RLock()
        self._closed = self._warned = False
        self.last_step = StepRecord(free_blocks=config.num_blocks)

    @property
    def info(self) -> ModelInfo:
        return self.intake.info

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Within it, no other thread steps the engine or uses its back end."""
        with self._lock:
            self._require_open()
            yield

    @property
    def model_config(self) -> ModelInfo:
        """Where vLLM's scripts read `max_model_len`."""
        return self.info

    def add_request(
        self,
        request_id: str,
        prompt: Any,
        params: SamplingParams | PoolingParams | None,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> None:
        intake, _held = self.intake_for(lora_request)
        checked: Checked
        if isinstance(params, PoolingParams):
            checked = intake.pooling.check(prompt, intake.pooling.check_params(params), priority)
        else:
            checked = intake.check(prompt, params, priority)
        self.submit([self.build(request_id, checked)])

    def intake_for(self, lora_request: Any) -> tuple[Intake, Adapter | None]:
        """The caller must hold the adapter until its requests are built."""
        if lora_request is None:
            return self.intake, None
        if not isinstance(lora_request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest", lora_request)
        self._require_open()
        digest, adapter = self.adapters.read(lora_request.lora_path)
        return self.intake.with_adapter(digest, lora_request), adapter

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Drop a request, or several, with no further output. Unknown ids are ignored."""
        ids = [request_id] if isinstance(request_id, str) else list(request_id)
        with self._lock, HeldInterrupts():
            for one in ids:
                self._uncollected.pop(one, None)
                if request := self._requests.pop(one, None):
                    for choice in request.choices:
                        if choice.seq in self._choices:
                            self._retire(choice)

    def has_unfinished_requests(self) -> bool:
        with self._lock:
            return bool(self._requests) or self._scheduler.has_work()

    def step(self) -> list[Any]:
        """The cumulative output of each request that gained a token or finished.

        It is a `RequestOutput`, or for `PoolingParams` a `PoolingRequestOutput`.
        """
        with self._lock:
            self._advance()
            return self._collect(list(self._uncollected))

    def step_for(self, request_ids: Collection[str]) -> list[AnyOutput]:
        """Step, and collect those of these requests that have finished. Other outputs stay."""
        with self._lock:
            self._advance()
            own = (x for x in self._uncollected.values() if x.id in request_ids and x.finished)
            outputs = self._collect([request.id for request in own])
            if not outputs and not self._scheduler.has_work():
                raise RuntimeError("requests of this batch were taken by another caller")
            return outputs

    def has_request(self, request_id: str) -> bool:
        return request_id in self._requests

    def fail_step(self, error: EngineError | RequestError) -> list[AnyOutput]:
        """After `step` has raised: end the requests that were in it, or all if it had none."""
        with self._lock, HeldInterrupts():
            backend = self._executor.runner.backend
            backend.download(backend.upload(np.zeros((1, 1))), 1)  # raises if the device is lost
            ids = {span.seq.request_id for span in self._flying} or set(self._requests)
            self._flying = []
            return self._fail(ids, error)

    def abort_all(self, error: EngineError) -> list[AnyOutput]:
        """End every request with this error, and return their last outputs."""
        with self._lock, HeldInterrupts():
            return self._fail(set(self._requests), error)

    def build(
        self,
        request_id: str,
        checked: Checked,
        resume: ResumeState | None = None,
        cancelled: threading.Event | None = None,
    ) -> AnyRequest:
        """Compiles any grammar. It changes no state, so it need not wait for a step."""
        self._require_open()
        checks.text("request_id", request_id)
        adapter = self.adapters.find(checked.adapter)
        if isinstance(checked, CheckedPooling):
            return PoolingRequest(request_id, checked, self.info, self.config, adapter)
        tokenizer, resume = self.intake.tokenizer, resume or ResumeState()
        grammar = None
        if checked.constraint:
            grammar = self.grammars.compile(checked.constraint, checked.kept_stops, cancelled)
        request = Request(
            request_id, checked, self.info, self.config, tokenizer, grammar, resume, adapter
        )
        if request.snapshot:
            self._snapshots.check(request.leader, request.snapshot)
        return request

    def submit(self, requests: abc.Sequence[AnyRequest]) -> None:
        """They all enter before the next step, or none does."""
        with self._lock, HeldInterrupts():
            for request in requests:
                if request.id in self._requests:
                    raise ValueError(
                        f"duplicate request id {request.id!r}: that request is unfinished"
                    )
            for request in requests:
                self._enter(request)

    def stats(self) -> Stats:
        with self._lock:
            running = sum(not seq.finished for seq in self._scheduler.running)
            return Stats(
                running=running,
                waiting=len(self._choices) - running,
                cache_usage=self._scheduler.tables.usage,
                swap_bytes=self._snapshots.bytes,
                disk_hits=self.disk.hits if self.disk else 0,
                disk_bytes=self.disk.directory.bytes if self.disk else 0,
            )

    def reset_prefix_cache(self) -> None:
        self._require_open()
        with self._lock, HeldInterrupts():
            self._scheduler.tables.forget_all()
            if encoder := self._executor.encoder:
                encoder.forget_all()

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.abort_request(list(self._requests))
                self._scheduler.roll_back()
                if self.disk:
                    self.disk.close()
                    self.disk = None
                self._masks.close()
                self.grammars.close()
                self._executor.runner.backend.close()
                if self._trace:
                    self._trace.close()
                self._scheduler.swap = None
                if encoder := self._executor.encoder:
                    encoder.forget_all()
                # They hold weights and caches.
                del self._executor, self._planner, self._snapshots, self.weights, self.adapters

    def _fail(self, ids: set[str], error: EngineError | RequestError) -> list[AnyOutput]:
        for choice in list(self._choices.values()):
            if choice.request.id in ids:
                choice.fail(error)
                self._retire(choice)
                self._uncollected[choice.request.id] = choice.request
        return self._collect(list(self._uncollected))

    def _enter(self, request: AnyRequest) -> None:
        if request.checked.priority != request.leader.priority and not self._warned:
            log.warning('Priorities have no effect without scheduling_policy="priority"')
            self._warned = True
        self._requests[request.id] = request
        snapshot = request.take_snapshot()
        for choice in request.choices:
            if not choice.done:
                self._choices[choice.seq] = choice
                if snapshot:  # followers too, since the prompt's last block is not shared
                    self._snapshots.put(choice.seq, snapshot)
        self._scheduler.add(request.leader)
        if self._trace:
            self._trace.arrive(request.id)

    def _advance(self) -> None:
        self._require_open()
        self._flying = []
        if self.asleep:
            raise ValueError(
                f"the engine is asleep ({', '.join(sorted(self.asleep))}); call wake_up"
            )
        if self.weights.discarded and self._scheduler.has_work():
            self.weights.restore()
        held = self._masks.wait(len(self._scheduler.running))
        if self.disk:
            line = [seq for seq, _ in self._scheduler.next_waiting(self.max_seqs)]
            held = held | self.disk.read_ahead(line, may_block=not self._scheduler.running)
        began = time.perf_counter()
        try:
            with HeldInterrupts():
                plan = self._planner.plan(held, self._executor.runner.rows_in_flight)
            self._flying = [seq.span for seq in self._scheduler.running if seq.span]
            work = [(span, self._choices[span.seq].sampler) for span in plan.spans]
            results = self._executor.run(work, plan.tiles.values())
            with HeldInterrupts():
                self._measure(time.perf_counter() - began)
                if self._trace:
                    self._trace.step(began, plan, results)
                accepted = sum(map(self._commit, results))
                self._evict_tiles()
                self.last_step = self._record(plan, results, accepted, time.perf_counter() - began)
                self._flying = []
        except BaseException:
            with HeldInterrupts():
                self._executor.clear()
                self._scheduler.roll_back()
            raise

    def _measure(self, seconds: float) -> None:
        runner = self._executor.runner
        if self._flying and runner.passes:
            seconds -= self._executor.other_seconds
            # With early exit a step may be fewer passes than a token needs.
            self._planner.measure(self._flying, seconds * max(runner.loops / runner.passes, 1))

    def _record(
        self, plan: Plan, results: list[SpanResult], accepted: int, seconds: float
    ) -> StepRecord:
        swapped = sum(self._snapshots.length(seq) > 0 for seq in plan.preempted)
        free_blocks = self._scheduler.tables.groups[0].pool.free
        return record_step(plan, results, accepted, swapped, free_blocks, seconds)

    def _commit(self, result: SpanResult) -> int:
        """Returns how many drafts became output."""
        seq = result.span.seq
        choice = self._choices.get(seq)  # none if it was aborted in flight
        if choice and not choice.request.fingerprint:
            choice.request.fingerprint = self.info.fingerprint_with(choice.request.checked.adapter)
        kept = choice.take(result) if choice else []
        if self.disk:
            self.disk.write_behind(result.span)
        self._scheduler.commit(result.span, kept)
        if result.drafts:
            self._planner.record_acceptance(seq, len(result.drafts), result.accepted)
        if isinstance(choice, PoolingRequest):
            if choice.done:
                self._uncollected[choice.id] = choice
                self._retire(choice)
        elif choice and result.sampled:
            if (request := choice.request).has_output:
                self._uncollected[request.id] = request
            goes_on = kept and seq.max_len > len(seq.tokens)
            if request.prefill_only and seq is request.leader and goes_on:
                request.snapshot = self._snapshots.take(seq)
            if choice.done:
                self._retire(choice)
            elif choice.cursor and choice.cursor.behind:
                self._masks.add(choice.cursor)
        return min(result.accepted, len(kept))

    def _evict_tiles(self) -> None:
        """The first in line may have had tiles encoded ahead."""
        if encoder := self._executor.encoder:
            waiting = self._scheduler.waiting
            heads = filter(None, (waiting.head(), waiting.head(with_long=False)))
            encoder.evict([*self._scheduler.running, *heads])

    def _retire(self, choice: Choice | PoolingRequest) -> None:
        if self.disk:
            self.disk.release(choice.seq)
        self._scheduler.finish(choice.seq)
        del self._choices[choice.seq]
        if choice.cursor:
            choice.cursor.rewind()

    def _collect(self, ids: Iterable[str]) -> list[AnyOutput]:
        outputs = [self._uncollected[one].output() for one in ids]
        for output in outputs:
            del self._uncollected[output.request_id]
            if output.finished:
                del self._requests[output.request_id]
        return outputs

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError("the engine has been closed")


def _offer(
    drafter: Drafter, choices: dict[Sequence, Choice | PoolingRequest], seq: Sequence, most: int
) -> Offer:
    sampler = choices[seq].sampler
    assert sampler
    return drafter.offer(seq, sampler, most)
