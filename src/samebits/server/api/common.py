"""What APIs share: turning deltas into one response, or into a stream of chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import abc, defaultdict
from dataclasses import replace
from typing import Any

from ...intake.checked import Checked, CheckedParams, CheckedRequest
from ...outputs import Logprobs, finite
from ...util import checks
from ...worker.messages import Delta, join
from ..errors import ApiError
from ..limits import MAX_PROMPT_LOGPROBS, MAX_SEQUENCE_TOKENS
from .encoding import Json, encode, encode_large
from .generation import Generation, StreamOptions
from .served import Served

DONE = b"data: [DONE]\n\n"


class Api(ABC):
    """The handling of one request body.

    Constructing it checks and tokenises, so do that off the event loop.
    """

    body_type: Any
    id_prefix: str  # with its separator
    requests: abc.Sequence[Checked]
    reports_errors = False  # whether a choice's error is part of the reply, and not the request's

    def __init__(self, served: Served, body: Any) -> None:
        self.intake, self.body = served.intake_for(body.model), body
        self.served, self.model_name = served, body.model or served.names[0]
        self.answer_under(self.intake.info.fingerprint)
        self.id, self.created = self.new_id(), int(time.time())

    def answer_under(self, fingerprint: str) -> None:
        """Note the answer's fingerprint, unless the request insists on another."""
        self.fingerprint = fingerprint
        if (wanted := self.body.system_fingerprint) not in (None, "", fingerprint):
            message = f"the request insists on {wanted[:100]!r}, and the model has {fingerprint!r}"
            raise ApiError(400, message, "system_fingerprint", "fingerprint_mismatch")

    def store(self, keys: abc.Collection[str]) -> None:
        """Keep the finished reply for later requests, if `is_stored`. `keys` are API keys."""
        raise NotImplementedError

    @property
    def is_stored(self) -> bool:
        return False

    def new_id(self) -> str:
        return self.id_prefix + uuid.uuid4().hex

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json: ...

    def heading(self, kind: str) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model_name,
            "system_fingerprint": self.fingerprint,
        }


class Generating(Api):
    def __init__(self, served: Served, body: Generation) -> None:
        super().__init__(served, body)
        self.requests: list[CheckedRequest] = []
        self.prompt_tokens = self.generated = 0
        self.cached: dict[int, int] = {}  # cached tokens by prompt
        self.tokens = defaultdict[tuple[int, int], list[int]](list)  # by prompt and choice

    # Each of these returns a stream's bytes for that moment, which may be empty.

    def stream_start(self) -> bytes:
        return b""

    @abstractmethod
    def stream_delta(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def stream_keep_alive(self) -> bytes: ...

    def stream_end(self) -> bytes:
        return b""

    @abstractmethod
    def stream_error(self, error: ApiError) -> bytes: ...

    def sampling(self, max_tokens: int | None, **resolved: Any) -> CheckedParams:
        if limit := (self.served.config.override_generation_config or {}).get("max_new_tokens"):
            max_tokens = limit if max_tokens is None else min(max_tokens, limit)
        params = self.body.sampling(self.intake.info.defaults, max_tokens=max_tokens, **resolved)
        checked = self.intake.check_params(params)
        if prediction := self.body.prediction:
            return replace(checked, predictions=(self.intake.predicted_tokens(prediction.text),))
        return checked

    def add(self, request: CheckedRequest) -> None:
        self.requests.append(request)
        self.prompt_tokens += len(request.tokens)
        tokens, top = self.prompt_tokens * request.params.n, request.params.prompt_logprobs
        checks.integer("the number of prompt tokens times n", tokens, 1, MAX_SEQUENCE_TOKENS)
        if top is not None:
            name = "the number of prompt logprobs in the response"
            checks.integer(name, tokens * (top + 1), 1, MAX_PROMPT_LOGPROBS)

    def spell(self, token: int) -> str:
        """A token as logprobs show it."""
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self.intake.tokenizer.token_text(token)

    def alternatives(self, entries: Logprobs) -> list[int]:
        """The tokens of a position's `top_logprobs`, likeliest first."""
        params, ranked = self.requests[0].params, sorted(entries, key=lambda x: entries[x].rank)
        return ranked if params.logprob_token_ids else ranked[: params.logprobs]

    def segments(self, delta: Delta | None) -> Json:
        """The field `segments`, for the end of a choice on a server whose weights can change."""
        if not (delta and delta.finish_reason and self.served.options.enable_updates):
            return {}
        return {"segments": [segment._asdict() for segment in delta.segments]}

    def take(self, delta: Delta) -> Delta:
        """Count a delta's tokens."""
        self.generated += len(delta.token_ids)
        self.tokens[delta.prompt, delta.choice] += delta.token_ids
        self.cached.setdefault(delta.prompt, delta.cached_tokens)
        return delta


class ResponseBuilder(Generating):
    """An API whose responses and chunks are lists of choices."""

    kinds: tuple[str, str]  # `object` of a whole response, and of a chunk

    def __init__(self, served: Served, body: Generation) -> None:
        super().__init__(served, body)
        self._stream_options = body.stream_options or StreamOptions()
        if served.options.enable_force_include_usage:
            self._stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._prompt_logprobs: dict[int, list[Json | None]] = {}

    @abstractmethod
    def describe(self, delta: Delta, streaming: bool) -> Json | None:
        """A choice's own fields, or None if a stream has nothing to show yet."""

    def chunks(self, choice: Json, delta: Delta) -> list[Json]:
        """The chunks that stream a piece of a choice."""
        return [self._envelope(self.kinds[1], [choice])]

    def stream_keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def stream_end(self) -> bytes:
        if not self._stream_options.include_usage:
            return DONE
        return _event(encode(self._envelope(self.kinds[1], []) | {"usage": self._usage()})) + DONE

    def stream_error(self, error: ApiError) -> bytes:
        return _event(encode(error.body())) + DONE

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(self.take(delta), streaming=False) for delta in join(deltas)]
        return self._envelope(self.kinds[0], choices) | {"usage": self._usage()}

    def stream_delta(self, delta: Delta) -> bytes:
        to_bytes = encode_large if delta.prompt_logprobs else encode
        choice = self._choice(self.take(delta), streaming=True)
        chunks = self.chunks(choice, delta) if choice else []
        if self._stream_options.include_usage:
            usage = self._usage() if self._stream_options.continuous_usage_stats else None
            chunks = [chunk | {"usage": usage} for chunk in chunks]
        return b"".join(_event(to_bytes(chunk)) for chunk in chunks)

    def _choice(self, delta: Delta, streaming: bool) -> Json | None:
        if (described := self.describe(delta, streaming)) is None:
            return None
        request = self.requests[delta.prompt]
        choice: Json = {
            "index": delta.prompt * request.params.n + delta.choice,
            "seed": request.seed,
            "noise_key": request.noise_key,
        }
        choice |= {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            choice["prompt_token_ids"] = request.tokens if delta.first else None
        if delta.sampling_mask:
            choice["sampling_mask"] = delta.sampling_mask
        if self.intake.info.num_loops > 1:
            choice["exit_loops"] = delta.exit_loops
        if self.body.prompt_logprobs is not None and delta.prompt_logprobs:
            if delta.prompt not in self._prompt_logprobs:  # all of a prompt's choices share them
                scores = [_by_id(x) if x else None for x in delta.prompt_logprobs]
                self._prompt_logprobs[delta.prompt] = scores
            choice["prompt_logprobs"] = self._prompt_logprobs[delta.prompt]
        return choice | self.segments(delta) | described

    def is_silent(self, delta: Delta) -> bool:
        """Whether a delta has nothing to report besides its text."""
        extras = self.body.return_token_ids or delta.sampling_mask or self.intake.info.num_loops > 1
        return not (extras or delta.logprobs or delta.prompt_logprobs or delta.finish_reason)

    def _envelope(self, kind: str, choices: list[Any]) -> Json:
        return self.heading(kind) | {"choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt_tokens + self.generated,
            "prompt_tokens_details": {"cached_tokens": sum(self.cached.values())},
        }


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def _by_id(entries: Logprobs) -> Json:
    return {
        str(token): {"logprob": finite(x.logprob), "rank": x.rank, "decoded_token": x.decoded_token}
        for token, x in entries.items()
    }
