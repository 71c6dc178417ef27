"""What completions and chat share: turning deltas into a stream of chunks, or into one response."""

import json
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

from ...engine.intake import CheckedRequest, Intake
from ...outputs import Logprobs
from ...params import SamplingParams
from ...util import checks
from ...worker.messages import Delta, join
from ..errors import ApiError
from .bodies import Generation, StreamOptions

Json = dict[str, Any]


@dataclass(frozen=True)
class Served:
    """The model, as far as the server needs it."""

    names: list[str]
    intake: Intake

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            names = ", ".join(self.names)
            message = f"the model {name[:200]!r} does not exist; this server has {names}"
            raise ApiError(404, message, "model")


class ResponseBuilder(ABC):
    """For one body. Constructing it checks and tokenises, so do that off the event loop."""

    body_type: type[Generation]
    id_prefix: str
    kinds: tuple[str, str]  # `object` of a whole response, and of a chunk

    def __init__(self, served: Served, body: Generation) -> None:
        self.intake, self.body, self._model = served.intake, body, body.model or served.names[0]
        self.id, self._created = f"{self.id_prefix}-{uuid.uuid4().hex}", int(time.time())
        self.requests: list[CheckedRequest] = []
        self._scores_only = False
        self._generated = 0
        self._cached: dict[int, int] = {}

    def sampling(self, max_tokens: int | None, **settled: Any) -> SamplingParams:
        """With max_tokens 0, the engine makes one token and it is dropped."""
        if max_tokens == 0:
            checks.integer("min_tokens", self.body.min_tokens or 0, 0, 0)
            self._scores_only, max_tokens = True, 1
        return self.body.sampling(self.intake.info.defaults, max_tokens=max_tokens, **settled)

    @abstractmethod
    def describe(self, delta: Delta, streaming: bool) -> Json | None:
        """A choice's own fields, or None if a stream has nothing to show yet."""

    async def stream(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        options = self.body.stream_options or StreamOptions()
        try:
            async for delta in deltas:
                if choice := self._choice(self._take(delta), streaming=True):
                    chunk = self._envelope(self.kinds[1], [choice])
                    if options.include_usage:
                        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                    yield _event(chunk)
            if options.include_usage:
                yield _event(self._envelope(self.kinds[1], []) | {"usage": self._usage()})
        except ApiError as error:
            yield _event(error.body())
        yield b"data: [DONE]\n\n"

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(self._take(delta), streaming=False) for delta in join(deltas)]
        return self._envelope(self.kinds[0], choices) | {"usage": self._usage()}

    def _take(self, delta: Delta) -> Delta:
        """Count a delta's tokens, or drop them."""
        if self._scores_only:
            delta = replace(
                delta,
                text="",
                token_ids=[],
                logprobs=None if delta.logprobs is None else [],
                exit_loops=[],
                finish_reason="length",
                stop_reason=None,
            )
        self._generated += len(delta.token_ids)
        self._cached.setdefault(delta.prompt, delta.cached_tokens)
        return delta

    def _choice(self, delta: Delta, streaming: bool) -> Json | None:
        if (own := self.describe(delta, streaming)) is None:
            return None
        request = self.requests[delta.prompt]
        choice: Json = {
            "index": delta.prompt * request.params.n + delta.choice,
            "seed": request.seed,
        }
        choice |= {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            choice["prompt_token_ids"] = request.tokens if delta.first else None
        if self.intake.info.num_loops > 1:
            choice["exit_loops"] = delta.exit_loops
        if self.body.prompt_logprobs is not None and delta.prompt_logprobs:
            choice["prompt_logprobs"] = [x and _by_id(x) for x in delta.prompt_logprobs]
        return choice | own

    def is_silent(self, delta: Delta) -> bool:
        """Whether a delta has nothing to report besides its text."""
        extras = self.body.return_token_ids or self.intake.info.num_loops > 1
        return not (extras or delta.logprobs or delta.prompt_logprobs or delta.finish_reason)

    def _envelope(self, kind: str, choices: list[Any]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": self.intake.info.fingerprint,
            "choices": choices,
        }

    def _usage(self) -> Json:
        prompt = sum(len(request.tokens) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }


def finite(logprob: float) -> float:
    """JSON has no infinities."""
    return logprob if math.isfinite(logprob) else -9999.0


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _event(value: Json) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


def _by_id(entries: Logprobs) -> Json:
    return {
        str(token): {"logprob": finite(x.logprob), "rank": x.rank, "decoded_token": x.decoded_token}
        for token, x in entries.items()
    }
