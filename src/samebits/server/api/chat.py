"""/v1/chat/completions."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ...chat.capabilities import effort_variables
from ...chat.reply import Reply
from ...chat.turn import ChatTurn, ReplyRules
from ...util.fields import Count
from ...worker.messages import Delta
from ..limits import MAX_MESSAGES
from .bodies import Body, LogprobCount, Objects, must_be
from .common import ResponseBuilder
from .conversation import Conversing
from .encoding import Json
from .generation import Generation
from .served import Served

PROMPT_FIELDS = ("prompt_token_ids", "prompt_logprobs")  # vLLM's clients look for them at the top


class Conversation(Body):
    tools: Objects | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None

    def turn_of(self, messages: "list[Message]") -> ChatTurn:
        given = effort_variables(self.reasoning_effort)
        if self.add_generation_prompt is not None:
            given["add_generation_prompt"] = self.add_generation_prompt
        return ChatTurn(
            messages=[message.model_dump() for message in messages],
            tools=self.tools,
            template_variables=given | (self.chat_template_kwargs or {}),
            continue_final_message=bool(self.continue_final_message),
        )


class Message(Body):
    """A chat message. Extra fields are passed to the template, which may know them."""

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

    def token_limits(self) -> tuple[int | None, ...]:
        return self.max_completion_tokens, self.max_tokens

    def logprob_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return (self.top_logprobs or 0) if self.logprobs else None


class Chat(Conversing, ResponseBuilder):
    body_type = ChatRequest
    id_prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, served: Served, body: ChatRequest) -> None:
        super().__init__(served, body)
        self._begun: set[int] = set()  # the choices whose role has been sent

    def describe(self, delta: Delta, streaming: bool) -> Json | None:
        reply = self.replies[delta.choice]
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
            choice["logprobs"] = {"content": [self.position(*pair) for pair in pairs]}
        if reply.calls and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def chunks(self, choice: Json, delta: Delta) -> list[Json]:
        """The chunks for a piece of a choice.

        The role gets its own chunk, or clients count its neighbours twice, and it waits for the
        first token, so that it cannot be timed as one.
        """
        chunks = super().chunks(choice, delta)
        if delta.choice in self._begun:
            return chunks
        self._begun.add(delta.choice)
        role = {key: choice[key] for key in ("index", "seed", "noise_key")}
        role |= {"finish_reason": None}
        role |= {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        [opening] = super().chunks(role, delta)
        return [opening | _prompt_fields(choice), *chunks]

    def whole(self, deltas: list[Delta]) -> Json:
        response = super().whole(deltas)
        return response | _prompt_fields(response["choices"][0])

    def _message(self, reply: Reply, delta: Delta) -> Json:
        message: Json = {}
        calls: dict[int, Json] = {}
        index = reply.calls - 1
        for block, text in reply.feed(delta.text, delta.finish_reason):
            if block.kind != "call":
                message[block.kind] = message.get(block.kind, "") + (text or "")
            elif text is None:
                index += 1
                calls[index] = {"index": index} | block.as_tool_call()
                calls[index]["function"]["arguments"] = ""
            else:
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["arguments"] += text
        if self.body.include_reasoning is False:
            message.pop("reasoning", None)
        if "reasoning" in message:  # clients read one name or the other
            message["reasoning_content"] = message["reasoning"]
        return message | ({"tool_calls": list(calls.values())} if calls else {})


def _prompt_fields(choice: Json) -> Json:
    return {name: choice[name] for name in PROMPT_FIELDS if name in choice}
