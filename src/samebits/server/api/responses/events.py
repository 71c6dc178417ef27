"""A reply, as the items and events of a response."""

import hashlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

from ....chat.parsing.values import decode
from ....chat.reply import Block
from ....intake.source import describe_params
from ....journal.stored import Kind
from ....loading.fingerprint import RELEASE_PARTS
from ....worker.messages import Delta, join
from ...errors import ApiError, checking_request
from ..encoding import Json
from ..events import EventApi
from ..served import Served
from .history import extend_conversation, resolved
from .request import ResponsesRequest

# For each type of item: its id's prefix, the name of its text's events, and that text's field.
KINDS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
ERROR_CODES = {400: "invalid_prompt", 503: "server_is_overloaded"}


class Responses(EventApi):
    body_type = ResponsesRequest
    id_prefix = "resp_"

    def __init__(self, served: Served, body: ResponsesRequest) -> None:
        super().__init__(served, body)
        self._params = self.request.params  # as asked for; an audit may shorten the request's
        self._items: list[Json] = []
        self._numbers = itertools.count()
        self._earlier = len(self.body.input) - len(body.input)  # items that came from the store

    @property
    def is_stored(self) -> bool:
        return bool(self.served.store and (self.body.store is not False or self.body.conversation))

    def store(self, keys: Collection[str]) -> None:
        store, body = self.served.store, self.body
        assert store
        given = list(resolved(store, body.input))
        if body.store is not False:
            entries: dict[tuple[str, Kind], Json] = {(x["id"], "item"): x for x in self._items}
            entries[self.id, "response"] = {"input": given} | self.response()
            store.put(self.id, entries, keys)
        if body.conversation:
            with checking_request():
                extend_conversation(
                    store, body.conversation, given[self._earlier :] + self._items, keys
                )

    def begin(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self.response()}
        yield self.keep_alive()

    def open(self, block: Block) -> Iterator[Json]:
        self._items.append(item := self._item(block))
        yield self._of_item("output_item.added")
        if item["type"] == "message":
            yield self._within("content_part.added", part=_text_part("", []))

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        """The events for a block's new text.

        A custom tool has none, since its input is known only once it is whole.
        """
        if (kind := self._items[-1]["type"]) != "custom_tool_call":
            extra: Json = {"logprobs": []} if kind == "message" else {}
            yield self._within(f"{KINDS[kind][1]}.delta", delta=text, **extra)

    def close(self, block: Block, last: Delta | None) -> Iterator[Json]:
        item, text = self._items[-1], block.text
        extra: Json = {}
        _, events, field = KINDS[item["type"]]
        if item["type"] == "message":
            extra = {"logprobs": self._logprobs() if last else []}
            item["content"] = [_text_part(text, extra["logprobs"])]
        elif item["type"] == "reasoning":
            item["content"] = [{"type": "reasoning_text", "text": text}]
        elif item["type"] == "custom_tool_call":
            item[field] = text = _input_of(text)
            yield self._within(f"{events}.delta", delta=text)
        else:
            item[field], extra = text, {"name": item["name"]}
        yield self._within(f"{events}.done", **{field: text}, **extra)
        if item["type"] == "message":
            yield self._within("content_part.done", part=item["content"][0])
        item["status"] = _status(last) if last else "completed"
        yield self._of_item("output_item.done")

    def end(self) -> Iterator[Json]:
        response = self.response()
        yield {"type": f"response.{response['status']}", "response": response}

    def keep_alive(self) -> Json:
        """A keep-alive event. Some clients' timers ignore a comment."""
        return {"type": "response.in_progress", "response": self.response() | {"output": []}}

    def fail(self, error: ApiError) -> Json:
        code = ERROR_CODES.get(error.status, "server_error")
        failure = {"status": "failed", "error": {"code": code, "message": error.message}}
        return {"type": "response.failed", "response": self.response() | failure}

    def stamp(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._numbers)}

    def response(self) -> Json:
        body, params = self.body, self._params
        status = _status(self.finished) if self.finished else "in_progress"
        is_aborted = self.finished and self.finished.finish_reason == "abort"
        cut = {"reason": "abort" if is_aborted else "max_output_tokens"}
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": cut if status == "incomplete" else None,
            "output": self._items,
            "usage": self._usage() if self.finished else None,
            "instructions": body.instructions,
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools or ()],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "metadata": body.metadata,
            "store": bool(self.served.store) and body.store is not False,
            **self._history(),
            **self.extras(),
        }

    def _history(self) -> Json:
        if name := self.body.conversation:
            return {"conversation": {"id": name}}
        previous = self.body.previous_response_id
        return {"previous_response_id": previous} if previous else {}

    @cached_property
    def _settings(self) -> str:
        """The settings that decide an item, besides the tokens and the noise in its block's id.

        An `item_reference` names only the id, so items that differ must never share an id.
        """
        params = describe_params(replace(self._params, seed=None, noise_key=None))
        parts = self.served.intake.info.fingerprint_parts
        model = [value for name, value in parts.items() if name not in RELEASE_PARTS]
        images = [tile.picture.digest for tile in self.request.tiles]
        return repr((params, model, self.request.adapter, images, self._chat.functions))

    def _item(self, block: Block) -> Json:
        fields: Json
        if block.kind == "content":
            kind, fields = "message", {"role": "assistant", "content": []}
        elif block.kind == "reasoning":
            kind, fields = "reasoning", {"summary": [], "content": []}
        else:
            tool, namespace = self.body.offered.get(block.name, (None, None))
            kind = "custom_tool_call" if tool and tool.type == "custom" else "function_call"
            name = tool.name if tool else block.name
            fields = {"call_id": block.as_tool_call()["id"], "name": name, KINDS[kind][2]: ""}
            fields |= {"namespace": namespace} if namespace else {}
        digest = hashlib.sha256(ascii((block.id, self._settings)).encode()).hexdigest()[:24]
        return {"type": kind, "id": f"{KINDS[kind][0]}_{digest}", "status": "in_progress"} | fields

    def _of_item(self, name: str) -> Json:
        index = len(self._items) - 1
        return {"type": f"response.{name}", "output_index": index, "item": self._items[-1]}

    def _within(self, event: str, **fields: object) -> Json:
        item = self._items[-1]
        place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        place |= {"content_index": 0} if "content" in item else {}
        return {"type": f"response.{event}"} | place | fields

    def _logprobs(self) -> list[Json]:
        """The logprobs of every token, as in a chat."""
        [whole] = join(self.deltas)
        return list(map(self.position, whole.token_ids, whole.logprobs or ()))

    def _usage(self) -> Json:
        thoughts = "".join(x.text for x in self.reply.blocks if x.kind == "reasoning")
        reasoning = min(len(self.intake.tokenizer.encode(thoughts, False)), self.generated)
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached[0], "cache_write_tokens": 0},
            "output_tokens": self.generated,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": self.prompt_tokens + self.generated,
        }


def _status(last: Delta) -> str:
    return "incomplete" if last.finish_reason in ("length", "abort") else "completed"


def _text_part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _input_of(arguments: str) -> str:
    given = decode(arguments)
    text = given.get("input") if isinstance(given, dict) else None
    return text if isinstance(text, str) else arguments
