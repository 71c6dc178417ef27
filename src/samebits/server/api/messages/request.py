"""A Messages body, as a turn."""

import functools
import logging
from typing import Annotated, Any, Literal

from pydantic import Field

from ....chat.turn import ChatTurn, ReplyRules, effort_variables
from ....params import SamplingParams
from ....util import checks
from ....util.fields import Count
from ...limits import MAX_MESSAGES
from ..bodies import Tolerant
from ..encoding import Json
from ..events import EventRequest, add_to_assistant, function_tool, tool_call
from ..forms import ResponseFormat
from ..generation import Stops

log = logging.getLogger(__name__)

BILLING = "x-anthropic-billing-header"  # it opens a block that varies, and would defeat the cache


class Block(Tolerant):
    """Of any type."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    source: Any = None


Content = str | Annotated[list[Block], Field(fail_fast=True)]


class Message(Tolerant):
    role: Literal["user", "assistant", "system"]
    content: Content


class Tool(Tolerant):
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None  # Anthropic's own tools have none, and are left out
    strict: bool | None = None


class ToolChoice(Tolerant):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def rules(self) -> ReplyRules:
        if self.type == "tool":
            return ReplyRules(function=checks.text("tool_choice.name", self.name))
        choice = "required" if self.type == "any" else self.type
        return ReplyRules.of(choice, not self.disable_parallel_tool_use)


class Thinking(Tolerant):
    type: str
    budget_tokens: int | None = None


class OutputConfig(Tolerant):
    effort: str | None = None
    format: ResponseFormat | None = None


class CountRequest(EventRequest):
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    system: Content | None = None
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the older place
    cache_control: Any = None
    context_management: Any = None

    def turn(self) -> ChatTurn:
        messages: list[Json] = []
        for message in [Message(role="system", content=self.system or []), *self.messages]:
            _add_message(messages, message)
        last = messages[-1] if messages else {}
        tools = [tool for tool in self.tools or () if tool.input_schema is not None]
        return ChatTurn(
            messages=messages,
            tools=[
                function_tool(x.name or "", x.description, x.input_schema, x.strict) for x in tools
            ],
            template_variables=self._variables() | (self.chat_template_kwargs or {}),
            add_special_tokens=bool(self.add_special_tokens),
            continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
            reply=(self.tool_choice or ToolChoice()).rules(),
        )

    def _variables(self) -> Json:
        variables = effort_variables(self.output_config.effort if self.output_config else None)
        variables.pop("enable_thinking", None)  # here an effort does not imply thinking
        if self.thinking and self.thinking.type in ("enabled", "disabled"):
            variables["enable_thinking"] = self.thinking.type == "enabled"
        if self.thinking and self.thinking.budget_tokens:
            _warn_once("thinking.budget_tokens is not enforced; only max_tokens bounds thinking")
        return variables


class MessagesRequest(CountRequest):
    max_tokens: Count
    stop_sequences: Stops | None = None

    def token_limits(self) -> tuple[int | None, ...]:
        return (self.max_tokens,)

    def sampling(self, defaults: dict[str, Any], **settled: Any) -> SamplingParams:
        stops = {"stop": self.stop_sequences} if self.stop_sequences else {}
        return super().sampling(defaults, **settled, **stops)

    def own_form(self) -> tuple[str, Json] | None:
        form = (self.output_config.format if self.output_config else None) or self.output_format
        return ("output_config.format", form.form()) if form and form.type != "text" else None


def _add_message(messages: list[Json], message: Message) -> None:
    blocks = _blocks(message.content)
    if message.role == "assistant":
        for block in blocks:
            _add_answer(messages, block)
        return
    for result in (block for block in blocks if block.type == "tool_result"):
        parts = [_part(inner) for inner in _blocks(result.content or [])]
        if result.is_error:
            parts.insert(0, {"type": "text", "text": "Error:"})
        messages.append({"role": "tool", "tool_call_id": result.tool_use_id, "content": parts})
    said = [x for x in blocks if x.type != "tool_result" and not (x.text or "").startswith(BILLING)]
    if said:
        messages.append({"role": message.role, "content": list(map(_part, said))})


def _add_answer(messages: list[Json], block: Block) -> None:
    """Redacted thinking, and what Anthropic's own tools have left, are passed over."""
    if block.type == "text" and block.text:
        add_to_assistant(messages, "content", block.text)
    elif block.type == "thinking" and block.thinking:
        add_to_assistant(messages, "reasoning", block.thinking)
    elif block.type == "tool_use":
        name = checks.text("the name of a tool_use block", block.name)
        add_to_assistant(messages, "tool_calls", tool_call(block.id or "", name, block.input))


def _blocks(content: Any) -> list[Block]:
    if isinstance(content, str):
        return [Block(type="text", text=content)]
    return list(map(Block.model_validate, checks.items("a block's content", content)))


def _part(block: Block) -> Json:
    source = block.source if isinstance(block.source, dict) else {}
    if block.type == "text":
        return {"type": "text", "text": block.text or ""}
    if block.type == "document" and source.get("type") == "text":
        return {"type": "text", "text": source.get("data")}
    if block.type != "image":
        checks.refuse("the type of each block", '"text", "image" or "tool_result"', block.type)
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image_url", "image_url": url}


_warn_once = functools.cache(log.warning)
