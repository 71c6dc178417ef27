"""A reply, as the blocks and events of a message."""

from collections.abc import Collection, Iterator

from ....chat.parsing.values import decode
from ....chat.reply import Block
from ....worker.messages import Delta
from ...errors import MESSAGES, ApiError
from ..encoding import Json
from ..events import EventApi
from ..served import Served
from .request import MessagesRequest

DELTAS = {  # each block's delta type and field
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(EventApi):
    body_type = MessagesRequest
    id_prefix = "msg_"

    def __init__(self, served: Served, body: MessagesRequest) -> None:
        super().__init__(served, body)
        self._content: list[Json] = []  # the closed blocks

    @property
    def is_stored(self) -> bool:
        return self.body.thread is not None

    def store(self, keys: Collection[str]) -> None:
        assert self.served.store
        thread = self.body.thread_fields()
        thread["messages"].append({"role": "assistant", "content": self._content})
        self.served.store.put(self.id, {(self.id, "thread"): thread}, keys)

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.response()}

    def open(self, block: Block) -> Iterator[Json]:
        yield self._of_block("start", content_block=_shown(block, "", signature=""))

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = DELTAS[block.kind]
        yield self._of_block("delta", delta={"type": kind, field: text})

    def close(self, block: Block, last: Delta | None) -> Iterator[Json]:
        if block.kind == "reasoning":  # clients need a signature, but nothing checks it
            yield self._of_block("delta", delta={"type": "signature_delta", "signature": block.id})
        yield self._of_block("stop")
        self._content.append(_shown(block, block.text, signature=block.id))

    def end(self) -> Iterator[Json]:
        fields = {"delta": self._stop(), "usage": self._usage(), **self.extras()}
        yield {"type": "message_delta", **fields}
        yield {"type": "message_stop"}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def fail(self, error: ApiError) -> Json:
        return error.body(MESSAGES)

    def response(self) -> Json:
        heading = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        fields = {"content": self._content, **self._stop(), "usage": self._usage()}
        return {**heading, **fields, **self.extras()}

    def _of_block(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._content), **fields}

    def _stop(self) -> Json:
        last, sequence = self.finished, None
        if last is None:
            reason = None
        elif last.finish_reason == "abort":
            reason = "abort"
        elif last.finish_reason == "length":
            is_full = self.generated < self.body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        else:
            reason = "tool_use" if self.reply.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        cached = self.cached.get(0, 0)
        return {
            "input_tokens": self.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated,
        }


def _shown(block: Block, text: str, signature: str) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    arguments = decode(text)
    call = {"type": "tool_use", "id": block.as_tool_call()["id"], "name": block.name}
    return call | {"input": arguments if isinstance(arguments, dict) else {}}
