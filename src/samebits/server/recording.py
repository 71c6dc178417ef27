"""Records a request's prompts, each before the client gets the end of its answer."""

import asyncio
import logging
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

from starlette.datastructures import Headers

from ..journal.describing import describe_step, timed
from ..journal.recorder import Recorder
from ..worker.messages import Delta, generated
from .access import offered_keys
from .api.common import Generating
from .api.encoding import Json
from .api.table import MODEL_ROUTES

log = logging.getLogger(__name__)

# The headers that name an episode: samebits' own, Codex's, opencode's and Claude Code's.
SESSION_HEADERS = (
    "x-samebits-session",
    "session-id",
    "session_id",
    "thread-id",
    "x-session-id",
    "x-claude-code-session-id",
)
MAX_SESSION_LENGTH = 256


class Caller(NamedTuple):
    """What a request's headers say. The headers themselves are never recorded."""

    session: str | None = None
    keys: tuple[str, ...] = ()  # the API keys that the record must not hold

    @classmethod
    def of(cls, headers: Headers, server_keys: list[str]) -> Self:
        session = next(filter(None, map(headers.get, SESSION_HEADERS)), None)
        return cls(session and session[:MAX_SESSION_LENGTH], (*server_keys, *offered_keys(headers)))


class Recording:
    def __init__(self, recorder: Recorder, api: Generating, caller: Caller, arrived: float) -> None:
        self._recorder, self._api, self._caller, self._arrived = recorder, api, caller, arrived
        self._deltas: dict[int, list[Delta]] = {}  # by prompt, until it is written
        self._first_token_at: dict[int, float] = {}
        self._unfinished = [request.choices for request in api.requests]

    async def take(self, delta: Delta) -> None:
        """Keep a delta. If it ends its prompt, wait until the step is written."""
        self._deltas.setdefault(delta.prompt, []).append(delta)
        if delta.first and delta.token_ids:
            self._first_token_at.setdefault(delta.prompt, time.monotonic())
        if delta.finish_reason:
            self._unfinished[delta.prompt] -= 1
            if not self._unfinished[delta.prompt]:
                await asyncio.shield(asyncio.wrap_future(self._submit(delta.prompt)))

    def close(self) -> None:
        """Record the answers that were cut short."""
        for prompt in list(self._deltas):
            self._submit(prompt)

    @cached_property
    def _body(self) -> Json:
        return self._api.body.model_dump(by_alias=True, exclude_unset=True, warnings=False)

    def _submit(self, prompt: int) -> Future[None]:
        return self._recorder.thread.submit(self._write, prompt, self._deltas.pop(prompt))

    def _write(self, prompt: int, deltas: list[Delta]) -> None:
        api, request, first = self._api, self._api.requests[prompt], deltas[0]
        try:
            body = self._body
            if len(api.requests) > 1:
                body = body | {"prompt": body["prompt"][prompt]}
            setup = self._recorder.setup_of(request, first.fingerprint)
            choices = generated(deltas, request.choices)
            step = describe_step(api.intake, request, setup, choices, first.prompt_logprobs)
            step = timed(step, self._arrived, self._first_token_at.get(prompt), first.cached_tokens)
            route = next(route.paths[0] for route in MODEL_ROUTES if type(api) is route.api)
            step = replace(step, request=body, route=route, response_id=api.id)
            self._recorder.record(step, *self._caller)
        except Exception:
            log.exception("A step could not be recorded")
