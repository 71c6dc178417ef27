"""The asynchronous interface. Its engine has a process of its own, so no step blocks the loop."""

import asyncio
import contextlib
import itertools
import os
import tempfile
import time
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self, get_args

from .chat.public_tokenizer import PublicTokenizer
from .config import EngineConfig
from .engine.updates import SLEEPING_PARTS, Running
from .engine_args import EngineArgs
from .intake.checked import Checked, CheckedRequest, ModelInfo
from .intake.intake import Intake
from .journal.describing import describe_step, first_fingerprint, timed
from .outputs import PoolingOutput, PoolingRequestOutput, RequestOutput, with_lists
from .params import LoRARequest, PoolingParams, RequestOutputKind, SamplingParams
from .util import checks
from .util.errors import EngineError
from .vllm_options.requests import ASYNC_REQUEST, ASYNC_START
from .weights.transfer import ReceivedTensors, encode_tensors
from .worker.adapters import AdapterFolders
from .worker.gathering import Gathering
from .worker.messages import Command, Delta, generated
from .worker.service import Service

PauseMode = Literal["abort", "wait", "keep"]


@dataclass
class _OpenRequest:
    job: str
    is_aborted: bool = False


class AsyncLLM:
    """A model that streams answers, with `LLM`'s options and bits, under vLLM's names."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        service = Service(os.fspath(model), EngineConfig.from_options(options), None)
        self._engine, self._recorder = service.engine, service.recorder
        self._close = weakref.finalize(self, service.close)
        self._close.atexit = False  # the process ends by itself when its pipe closes
        self._intake = Intake(self._engine.info, service.processor, service.config)
        self._adapters = AdapterFolders(self._engine)
        self._adapter_locks = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()
        self._open: dict[str, _OpenRequest] = {}
        self._jobs = map(str, itertools.count())
        self._is_paused, self._asleep = False, set[str]()
        if self._recorder:
            self._recorder.note(self._engine.info)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **vllm_keywords: Any) -> Self:
        ASYNC_START.sift(vllm_keywords, {})
        return cls(**{x.name: getattr(engine_args, x.name) for x in fields(engine_args)})

    @property
    def model_config(self) -> ModelInfo:
        """Where vLLM's scripts read `max_model_len`."""
        return self._engine.info

    @property
    def fingerprint(self) -> str:
        return self._engine.info.fingerprint

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._intake.tokenizer, self._intake.template)

    tokenizer = property(get_tokenizer)

    async def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **vllm_keywords: Any,
    ) -> AsyncIterator[RequestOutput]:
        """Yield a request's outputs, as its `output_kind` says. A slow reader gets fewer of them.

        Cancelling the task, or closing the generator, frees the request.
        """
        ASYNC_REQUEST.sift(vllm_keywords, {})
        with self._opening(request_id) as opened:
            intake, arrived = await self._intake_for(lora_request), time.monotonic()
            request = intake.check(prompt, sampling_params, priority)
            if self._recorder:
                request = self._recorder.with_fork_noise(request)
            kind = request.params.output_kind
            gathering = Gathering(request_id, request, kind == RequestOutputKind.DELTA)
            recorded: list[Delta] = []
            async for batch in await self._submit(opened, _with_whole_outputs(request)):
                for delta in batch:
                    gathering.add(delta)
                if self._recorder:
                    recorded += batch
                if not gathering.finished and kind != RequestOutputKind.FINAL_ONLY:
                    yield gathering.output()
                elif gathering.finished:
                    break
        if self._recorder:
            writing = self._recorder.thread.submit(self._record, request, recorded, arrived)
            await asyncio.wrap_future(writing)
        yield with_lists(gathering.output())

    async def encode(
        self,
        prompt: Any,
        pooling_params: PoolingParams | None,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        **vllm_keywords: Any,
    ) -> AsyncIterator[PoolingRequestOutput]:
        """Yield a pooling request's only output."""
        ASYNC_REQUEST.sift(vllm_keywords, {})
        with self._opening(request_id) as opened:
            pooling = (await self._intake_for(lora_request)).pooling
            request = pooling.check(prompt, pooling.check_params(pooling_params), priority)
            [delta] = await anext(await self._submit(opened, request))
        if delta.error:
            raise delta.error
        yield PoolingRequestOutput(
            request_id=request_id,
            outputs=PoolingOutput(delta.pooled),
            prompt_token_ids=request.tokens,
            num_cached_tokens=delta.cached_tokens,
            fingerprint=delta.fingerprint,
        )

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests early, each with its tokens so far. Unknown ids are ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if opened := self._open.get(name):
                opened.is_aborted = True
                self._engine.interrupt(opened.job)

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    async def update_weights(self, weights: Any, running: Running = "wait") -> str:
        """Replace some or all tensors, as `LLM.update_weights` does, and return the fingerprint.

        The tensors must not change until this returns.
        """
        checks.one_of("running", running, get_args(Running))
        if isinstance(weights, str | os.PathLike):
            folder = os.path.abspath(os.path.expanduser(weights))
            return (await self._command(Command("update_weights", (folder,), running))).fingerprint

        async def send() -> ModelInfo:
            with tempfile.NamedTemporaryFile(prefix="samebits-update-") as file:
                await asyncio.to_thread(file.writelines, encode_tensors(weights))
                file.flush()
                received = ReceivedTensors(file.name)
                return await self._command(Command("update_weights", (received,), running))

        return (await asyncio.shield(send())).fingerprint

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        """Make new requests wait. Open ones are aborted, awaited, or kept as they are."""
        await self._command(Command("pause", running=_running_under(mode)))
        self._is_paused = True
        if clear_cache:
            await self.reset_prefix_cache()

    async def resume_generation(self) -> None:
        await self._command(Command("resume"))
        self._is_paused = False

    async def is_paused(self) -> bool:
        return self._is_paused

    async def wait_for_requests_to_drain(self, drain_timeout: float = 300) -> None:
        await asyncio.wait_for(self._command(Command("drain")), drain_timeout)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Free the cache, and at level 2 the weights too. Requests wait through a sleep."""
        await self._command(Command("sleep", (level,), _running_under(mode)))
        self._asleep = set(SLEEPING_PARTS)

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await self._command(Command("wake_up", (tags,)))
        self._asleep.difference_update(SLEEPING_PARTS if tags is None else tags)

    async def is_sleeping(self) -> bool:
        return bool(self._asleep)

    async def reset_prefix_cache(self, *_: bool, **__: bool) -> bool:
        """Forget every cached prefix and image. vLLM's switches are not needed."""
        await self._command(Command("reset_prefix_cache"))
        return True

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Load an adapter, and keep it until it is removed."""
        async with self._adapter_turn():
            await self._adapters.add(lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        async with self._adapter_turn():
            return await self._adapters.remove(lora_id)

    async def list_loras(self) -> set[int]:
        return set(self._adapters.added)

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",) * self._engine.info.generates + tuple(self._engine.info.pooling.tasks)

    async def check_health(self) -> None:
        self._listen()

    def shutdown(self) -> None:
        """End the engine's process. Open requests get an error."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _listen(self) -> None:
        if outage := self._engine.outage if self._close.alive else "the engine has been shut down":
            raise EngineError(outage)
        self._engine.listen()

    @contextlib.contextmanager
    def _opening(self, request_id: str) -> Iterator[_OpenRequest]:
        self._listen()
        if checks.text("request_id", request_id) in self._open:
            raise ValueError(f"duplicate request id {request_id!r}: that request is unfinished")
        self._open[request_id] = opened = _OpenRequest(next(self._jobs))
        try:
            yield opened
        finally:
            del self._open[request_id]
            self._engine.release(opened.job)

    async def _submit(self, opened: _OpenRequest, request: Checked) -> AsyncIterator[list[Delta]]:
        batches = await self._engine.submit(opened.job, [request], time.monotonic())
        if opened.is_aborted:  # while its adapter was loading
            self._engine.interrupt(opened.job)
        return batches

    async def _intake_for(self, lora_request: LoRARequest | None) -> Intake:
        if lora_request is None:
            return self._intake
        async with self._adapter_turn():
            return self._intake.with_adapter(await self._adapters.load(lora_request), lora_request)

    def _adapter_turn(self) -> asyncio.Lock:
        self._listen()
        return self._adapter_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())

    async def _command(self, command: Command) -> ModelInfo:
        self._listen()
        info = await self._engine.command(command)
        if self._recorder:
            self._recorder.thread.submit(self._recorder.note, info)
        return info

    def _record(self, request: CheckedRequest, deltas: list[Delta], arrived: float) -> None:
        assert self._recorder
        first, choices = deltas[0], generated(deltas, request.choices)
        self._recorder.note(self._engine.info)  # an update's outcome may not have been awaited yet
        setup = self._recorder.setup_of(request, first_fingerprint(choices) or first.fingerprint)
        step = describe_step(self._intake, request, setup, choices, first.prompt_logprobs)
        self._recorder.record(timed(step, arrived, None, first.cached_tokens))


def _with_whole_outputs(request: CheckedRequest) -> CheckedRequest:
    """The request for the engine's process, which makes its own deltas from whole outputs."""
    if request.params.output_kind != RequestOutputKind.DELTA:
        return request
    return replace(
        request, params=replace(request.params, output_kind=RequestOutputKind.CUMULATIVE)
    )


def _running_under(mode: PauseMode) -> Running:
    checks.one_of("mode", mode, get_args(PauseMode))
    return "continue" if mode == "keep" else mode
