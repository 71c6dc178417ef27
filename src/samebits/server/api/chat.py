"""/v1/chat/completions."""

import uuid
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ...chat.reply import ReplyParser
from ...chat.turn import ChatTurn, ReplyRules
from ...outputs import Logprob, Logprobs
from ...util.fields import Count
from ...worker.messages import Delta
from ..limits import MAX_MESSAGES
from .bodies import Body, LogprobCount, Objects, must_be
from .common import ResponseBuilder, Served
from .encoding import Json, finite
from .forms import check_schema_size
from .generation import Generation

PROMPT_FIELDS = ("prompt_token_ids", "prompt_logprobs")  # vLLM's clients look for them at the top


class Conversation(Body):
    tools: Objects | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None

    def turn_of(self, messages: "list[Message]") -> ChatTurn:
        own = {name: getattr(self, name) for name in ("add_generation_prompt", "reasoning_effort")}
        given = {name: x for name, x in own.items() if x is not None}
        return ChatTurn(
            messages=[message.model_dump() for message in messages],
            tools=self.tools,
            template_variables=given | (self.chat_template_kwargs or {}),
            continue_final_message=bool(self.continue_final_message),
        )


class Message(Body):
    """Extra fields reach the template, which may know them."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | Objects, must_be("a string or a list of parts")] | None = None
    name: str | None = None
    tool_calls: Annotated[Objects, must_be("a list of tool calls")] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


Messages = Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool,
    must_be('"none", "auto", "required", or an object that names a function'),
]


class ChatRequest(Generation, Conversation):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None

    def turn(self) -> ChatTurn:
        choice, parallel = self.tool_choice, self.parallel_tool_calls is not False
        if isinstance(choice, NamedTool):
            rules = ReplyRules(function=choice.function.name)
        else:
            rules = ReplyRules(tool_choice=choice or "auto", parallel_calls=parallel)
        turn = self.turn_of(self.messages)
        return replace(turn, add_special_tokens=bool(self.add_special_tokens), reply=rules)


@dataclass
class _Reply:
    parser: ReplyParser
    calls: int = 0
    begun: bool = False


class Chat(ResponseBuilder):
    body_type = ChatRequest
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, served: Served, body: ChatRequest) -> None:
        super().__init__(served, body)
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        check_schema_size("tools", body.tools)
        default = self.intake.info.defaults.get("max_tokens")
        limits = (body.max_completion_tokens, body.max_tokens, default)
        max_tokens = next((limit for limit in limits if limit is not None), None)
        logprobs = None
        if body.logprobs:
            logprobs = body.top_logprobs or 0
        checked = self.sampling(max_tokens, logprobs=logprobs)

        chat = self.intake.check_chat(body.turn(), checked, body.priority or 0, body.cache_salt)
        if chat.request.tiles and (body.model_extra or {}).get("mm_processor_kwargs"):
            raise ValueError("mm_processor_kwargs is a flag of the server, and not of a request")
        self.add(chat.request)
        schemas = chat.functions.schemas if chat.functions else None
        self._one_call = chat.functions is not None and not chat.functions.parallel
        phase = chat.request.opening_phase
        self._replies = [_Reply(ReplyParser(phase, schemas)) for _ in range(checked.params.n)]

    def describe(self, delta: Delta, streaming: bool) -> Json | None:
        reply = self._replies[delta.choice]
        message = self._message(reply, delta)
        if not message and self.is_silent(delta):
            return None
        if not streaming:
            message = {"role": "assistant", "content": None if message else ""} | message
        for call in [] if streaming else message.get("tool_calls", []):
            del call["index"]
        choice: Json = {"delta" if streaming else "message": message, "logprobs": None}
        if delta.logprobs is not None:
            pairs = zip(delta.token_ids, delta.logprobs, strict=True)
            choice["logprobs"] = {"content": [self._position(*pair) for pair in pairs]}
        if reply.calls and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def chunks(self, choice: Json, delta: Delta) -> list[Json]:
        """A role has a chunk of its own, or clients count what comes with it twice. It waits for
        the first token, so that it cannot pass for one.
        """
        chunks, reply = super().chunks(choice, delta), self._replies[delta.choice]
        if reply.begun:
            return chunks
        reply.begun = True
        role = {"index": choice["index"], "seed": choice["seed"], "finish_reason": None}
        role |= {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        [opening] = super().chunks(role, delta)
        return [opening | _prompt_fields(choice), *chunks]

    def whole(self, deltas: list[Delta]) -> Json:
        response = super().whole(deltas)
        return response | _prompt_fields(response["choices"][0])

    def _message(self, reply: _Reply, delta: Delta) -> Json:
        message: Json = {}
        calls: dict[int, Json] = {}
        for kind, text in reply.parser.feed(delta.text, last=delta.finish_reason is not None):
            if kind == "call":
                reply.calls += 1
            index = reply.calls - 1
            if kind in ("reasoning", "content"):
                message[kind] = message.get(kind, "") + text
            elif index and self._one_call:
                continue
            elif kind == "call":
                identity = {
                    "index": index,
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                }
                calls[index] = identity | {"function": {"name": text, "arguments": ""}}
            else:
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["arguments"] += text
        if self.body.include_reasoning is False:
            message.pop("reasoning", None)
        if "reasoning" in message:  # clients read one name or the other
            message["reasoning_content"] = message["reasoning"]
        return message | ({"tool_calls": list(calls.values())} if calls else {})

    def _position(self, token: int, entries: Logprobs) -> Json:
        def shown(token: int, entry: Logprob) -> Json:
            data = list(self.intake.tokenizer.token_bytes(token))
            return {"token": self.spell(token), "logprob": finite(entry.logprob), "bytes": data}

        best = sorted(entries.items(), key=lambda x: x[1].rank)[: self.requests[0].params.logprobs]
        return shown(token, entries[token]) | {"top_logprobs": [shown(*pair) for pair in best]}


def _prompt_fields(choice: Json) -> Json:
    return {name: choice[name] for name in PROMPT_FIELDS if name in choice}
