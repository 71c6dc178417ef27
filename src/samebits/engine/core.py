"""The engine's interface: requests go in, and each step gives their outputs."""

import contextlib
import logging
import threading
from collections import abc
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ..backends.base import HostJob
from ..backends.specs import Adapter
from ..intake.checked import Checked, CheckedPooling, ModelInfo
from ..intake.intake import Intake
from ..loading.startup import EngineParts, Loaded
from ..params import LoRARequest, PoolingParams, SamplingParams
from ..util import checks
from ..util.errors import EngineError, RequestError
from ..util.interrupts import HeldInterrupts
from .choices import Choice
from .open_requests import AnyOutput, AnyRequest, OpenRequests
from .pooling_request import PoolingRequest
from .records import Stats, StepRecord
from .request import Request, ResumeState
from .step import Stepper
from .trace import TraceWriter
from .updates import Updates

log = logging.getLogger(__name__)


class Engine:
    """One loaded model and its requests. Any thread may call it, and calls take turns.

    `docs/python.md` names the public methods. The others serve `LLM`, the worker and the tools.
    """

    def __init__(self, loaded: Loaded) -> None:
        self.config = config = loaded.config
        self.intake = loaded.intake
        self.requests = OpenRequests()
        trace = TraceWriter(config.trace_file, config) if config.trace_file else None
        self._stepper: Stepper | None = Stepper(loaded.parts, self.requests, trace)
        self._lock = threading.RLock()
        self._has_warned_of_priorities = False
        self.last_step = StepRecord(free_blocks=config.num_blocks or 0)
        self.updates = Updates(self)

    @property
    def info(self) -> ModelInfo:
        return self.intake.info

    model_config = info  # where vLLM's scripts read `max_model_len`

    @property
    def parts(self) -> EngineParts:
        return self._open_stepper().parts

    @contextlib.contextmanager
    def turn(self) -> Iterator[EngineParts]:
        """Hold the lock, so that no other thread steps the engine or uses its back end."""
        with self._lock:
            yield self.parts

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
        """The intake for an adapter, and the adapter. Hold it until its requests are built."""
        if lora_request is None:
            return self.intake, None
        if not isinstance(lora_request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest", lora_request)
        digest, adapter = self.parts.adapters.read(lora_request.lora_path)
        return self.intake.with_adapter(digest, lora_request), adapter

    def build(
        self,
        request_id: str,
        checked: Checked,
        resume: ResumeState | None = None,
        cancelled: threading.Event | None = None,
    ) -> AnyRequest:
        """Build a request, and compile any grammar. This changes no state, and takes no lock."""
        parts, resume = self.parts, resume or ResumeState()
        checks.text("request_id", request_id)
        adapter = parts.adapters.find(checked.adapter)
        if isinstance(checked, CheckedPooling):
            return PoolingRequest(
                request_id, checked, self.info, self.config, adapter, parts.executor
            )
        grammar, tokenizer = None, self.intake.tokenizer
        if constraint := checked.constraint:
            grammar = parts.grammars.compiler.compile(constraint, checked.kept_stops, cancelled)
        request = Request(
            request_id, checked, self.info, self.config, tokenizer, grammar, resume, adapter
        )
        if request.snapshot:
            parts.offload.snapshots.check(request.leader, request.snapshot)
        return request

    def submit(self, requests: abc.Sequence[AnyRequest]) -> None:
        """Add built requests: all of them before the next step, or none."""
        with self._lock, HeldInterrupts():
            self.requests.check_new(requests)
            for request in requests:
                self._warn_of_unused_priority(request)
                self._open_stepper().enter(request)

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Drop a request, or several, with no further output. Unknown ids are ignored."""
        ids = [request_id] if isinstance(request_id, str) else list(request_id)
        with self._lock, HeldInterrupts():
            for choice in self.requests.choices_of(ids):
                self._open_stepper().retire(choice)
            self.requests.forget(ids)

    def has_request(self, request_id: str) -> bool:
        return request_id in self.requests.by_id

    def has_unfinished_requests(self) -> bool:
        with self._lock:
            return bool(self.requests.by_id or (self._stepper and self.parts.scheduler.has_work()))

    def step(self) -> list[Any]:
        """Run a step, and return the output of each request that gained a token or finished.

        An output is a `RequestOutput`, or for `PoolingParams` a `PoolingRequestOutput`.
        """
        with self._lock:
            self.advance()
            return self.requests.collect()

    def advance(self, meanwhile: HostJob | None = None) -> None:
        """Run a step, and leave its outputs in `requests`.

        `meanwhile` is called while the kernels run, at least once unless the step fails. It may
        collect earlier steps' outputs.
        """
        with self._lock:
            stepper = self._open_stepper()
            stepper.flying = []
            self.updates.prepare_step()
            self.last_step = stepper.step(self.info, meanwhile)

    def step_for(self, request_ids: Collection[str]) -> list[AnyOutput]:
        """Run a step, and return only the final outputs of these requests. Other outputs stay."""
        with self._lock:
            self.advance()
            ready = self.requests.with_output.values()
            outputs = self.requests.collect(
                x.id for x in ready if x.id in request_ids and x.finished
            )
            if not outputs and not self.parts.scheduler.has_work():
                raise RuntimeError("requests of this batch were taken by another caller")
            return outputs

    def drain(self) -> None:
        """Finish all requests, and keep their outputs. Requests that wait through a sleep stay."""
        with self._lock:
            while self.parts.scheduler.has_work() and not self.updates.asleep:
                self.advance()

    def fail_step(self, error: EngineError | RequestError) -> list[AnyOutput]:
        """End the requests of the step that has just raised, or all requests if it had none."""
        with self._lock, HeldInterrupts():
            stepper = self._open_stepper()
            stepper.parts.executor.check_device()
            failed, stepper.flying = [span.seq.request_id for span in stepper.flying], []
            self._end(failed or self.requests.by_id, lambda choice: choice.fail(error))
            return self.requests.collect()

    def interrupt(self, request_ids: Iterable[str]) -> None:
        """End these requests as aborted. The next step returns their tokens so far."""
        with self._lock, HeldInterrupts():
            self._end(request_ids, lambda choice: choice.abort())

    def restart_requests(self) -> None:
        """Forget all cached and computed state. Open requests go on by recomputing theirs."""
        with self._lock, HeldInterrupts():
            self._open_stepper().restart_all()

    def stats(self) -> Stats:
        with self.turn() as parts:
            running = sum(not seq.finished for seq in parts.scheduler.running)
            waiting, usage = len(self.requests.choices) - running, parts.scheduler.tables.usage
            return Stats(
                running=running, waiting=waiting, cache_usage=usage, **parts.offload.stats()
            )

    def reset_prefix_cache(self) -> None:
        with self.turn() as parts, HeldInterrupts():
            parts.scheduler.tables.forget_all()
            parts.executor.forget_tiles()

    def close(self) -> None:
        with self._lock:
            if stepper := self._stepper:
                self.abort_request(self.requests.by_id)
                self._stepper = None
                stepper.close()

    def _end(self, ids: Iterable[str], end: Callable[[Choice], None]) -> None:
        for choice in self.requests.choices_of(ids):
            end(choice)
            self._open_stepper().retire(choice)
            self.requests.with_output[choice.request.id] = choice.request

    def _warn_of_unused_priority(self, request: AnyRequest) -> None:
        if (
            request.checked.priority != request.leader.priority
            and not self._has_warned_of_priorities
        ):
            log.warning('Priorities have no effect without scheduling_policy="priority"')
            self._has_warned_of_priorities = True

    def _open_stepper(self) -> Stepper:
        if not self._stepper:
            raise ValueError("the engine has been closed")
        return self._stepper
