"""APIs that stream one reply as named events, a block after another.

A whole response is what the stream's events add up to, so the two cannot differ.
"""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

from ...chat.reply import Block, Reply
from ...chat.turn import ChatTurn
from ...intake.checked import CheckedRequest
from ...journal.stored import Store
from ...worker.messages import Delta, join
from ..errors import ApiError
from ..limits import MAX_BODY_BYTES, MAX_MESSAGES
from .conversation import Conversing
from .encoding import Json, encode
from .generation import Generation
from .served import Served


class EventRequest(Generation):
    """The base of Responses and Messages bodies.

    It also takes a chat's sampling fields, such as `seed`.
    """

    n: Literal[1] | None = None
    prompt_logprobs: None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These cannot change an answer.
    metadata: Any = None
    service_tier: Any = None

    @abstractmethod
    def turn(self) -> ChatTurn: ...

    @abstractmethod
    def with_history(self, store: Store | None) -> Self:
        """The body with the stored history that it refers to, as if it had been sent whole."""

    def logprob_count(self) -> int | None:
        return None


class EventApi(Conversing):
    def __init__(self, served: Served, body: EventRequest) -> None:
        super().__init__(served, body.with_history(served.store))
        self.block: Block | None = None  # the open block
        self.deltas: list[Delta] = []

    @property
    def request(self) -> CheckedRequest:
        return self.requests[0]

    @property
    def reply(self) -> Reply:
        return self.replies[0]

    @abstractmethod
    def begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def close(self, block: Block, last: Delta | None) -> Iterable[Json]:
        """The events that close a block. `last` is given if the reply ends with this block."""

    @abstractmethod
    def end(self) -> Iterable[Json]: ...

    @abstractmethod
    def keep_alive(self) -> Json: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Json: ...

    @abstractmethod
    def response(self) -> Json:
        """The response so far."""

    def whole(self, deltas: list[Delta]) -> Json:
        for delta in deltas:
            list(self._events(delta))
        return self.response()

    def stream_start(self) -> bytes:
        return self._written(self.begin())

    def stream_delta(self, delta: Delta) -> bytes:
        return self._written(self._events(delta))

    def stream_keep_alive(self) -> bytes:
        return self._written([self.keep_alive()])

    def stream_error(self, error: ApiError) -> bytes:
        return self._written([self.fail(error)])

    @property
    def finished(self) -> Delta | None:
        """The last delta, once it has come."""
        return self.deltas[-1] if self.deltas and self.deltas[-1].finish_reason else None

    def extras(self) -> Json:
        """The fields that a client needs to repeat the answer: its seed, noise key and
        fingerprint.
        """
        extras: Json = {"seed": self.request.seed, "noise_key": self.request.noise_key}
        extras |= {"system_fingerprint": self.fingerprint} | self.segments(self.finished)
        if self.body.return_token_ids and self.finished:
            [whole] = join(self.deltas)
            return extras | {"prompt_token_ids": self.request.tokens, "token_ids": whole.token_ids}
        return extras

    def stamp(self, event: Json) -> Json:
        return event

    def _events(self, delta: Delta) -> Iterator[Json]:
        self.deltas.append(delta := self.take(delta))
        for block, text in self.reply.feed(delta.text, delta.finish_reason):
            if text is not None:
                yield from self.grow(block, text)
                continue
            if self.block:
                yield from self.close(self.block, None)
            self.block = block
            yield from self.open(block)
        if delta.finish_reason:
            if self.block:
                yield from self.close(self.block, delta)
            yield from self.end()

    def _written(self, events: Iterable[Json]) -> bytes:
        stamped = map(self.stamp, events)
        return b"".join(
            b"event: %s\ndata: %s\n\n" % (x["type"].encode(), encode(x)) for x in stamped
        )


def within_limits(history: Iterable[Json]) -> list[Json]:
    """A history's items or messages, unless they are more than one body could bring."""
    taken, size = [], 0
    for entry in history:
        taken.append(entry)
        size += len(json.dumps(entry, ensure_ascii=False, separators=(",", ":")))
        if len(taken) > MAX_MESSAGES or size > MAX_BODY_BYTES:
            raise ValueError(
                f"the whole history is past the limit of {MAX_MESSAGES} entries or of "
                f"{MAX_BODY_BYTES} bytes"
            )
    return taken


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    """A function tool in the form that chat templates expect."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: x for key, x in given.items() if x is not None}}


def add_to_assistant(messages: list[Json], key: str, value: Any) -> None:
    """Add reasoning, text or a call to the last assistant message, or start one.

    Consecutive parts form one turn.
    """
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    if key == "tool_calls":
        messages[-1].setdefault(key, []).append(value)
    else:
        messages[-1][key] = messages[-1].get(key, "") + value


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
