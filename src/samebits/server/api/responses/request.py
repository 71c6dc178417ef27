"""A Responses body, as a turn."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from ....chat.content import text_of
from ....chat.turn import ChatTurn, ReplyRules, effort_variables
from ....util import checks
from ....util.fields import Count
from ...limits import MAX_MESSAGES
from ..bodies import LogprobCount, Objects, Strings, Tolerant, must_be
from ..encoding import Json
from ..events import EventRequest, add_to_assistant, function_tool, tool_call
from ..forms import ResponseFormat

Content = Annotated[str | Objects, must_be("a string or a list of parts")]
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Item(Tolerant):
    """Of any type. Clients send back their own items with fields missing, or added."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Objects | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None


class Tool(Tolerant):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "Annotated[list[Tool], Field(fail_fast=True)] | None" = None


class Offered(NamedTuple):
    tool: Tool
    namespace: str | None


class Reasoning(Tolerant):
    effort: str | None = None


class Text(Tolerant):
    format: ResponseFormat | None = None


class ResponsesRequest(EventRequest):
    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Count | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: Strings | None = None
    top_logprobs: LogprobCount | None = None
    truncation: Literal["disabled"] | None = None
    store: bool | None = None
    prompt_cache_key: str | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    @field_validator("previous_response_id", "conversation", "prompt", "background")
    @classmethod
    def _refuse_state(cls, value: Any) -> None:
        if value:
            raise ValueError("this server stores nothing; send the whole history in input")

    @cached_property
    def offered(self) -> dict[str, Offered]:
        """By the name that the model sees. Clients add hosted tools unasked; those are left out."""
        found = [Offered(tool, None) for tool in self.tools or ()]
        found += [Offered(inner, x.tool.name) for x in found for inner in x.tool.tools or ()]
        offered: dict[str, Offered] = {}
        for own in found:
            if own.tool.type in ("function", "custom"):
                if (name := _full_name(own.tool.name, own.namespace)) in offered:
                    raise ValueError(f"two tools are named {name!r}")
                offered[name] = own
        return offered

    def turn(self) -> ChatTurn:
        rules, allowed = self._tool_rules()
        effort = effort_variables(self.reasoning.effort if self.reasoning else None)
        return ChatTurn(
            messages=self._messages(),
            tools=[_as_function(name, self.offered[name].tool) for name in allowed],
            template_variables=effort | (self.chat_template_kwargs or {}),
            add_special_tokens=bool(self.add_special_tokens),
            reply=replace(rules, parallel_calls=self.parallel_tool_calls is not False),
        )

    def token_limits(self) -> tuple[int | None, ...]:
        return self.max_output_tokens, self.max_tokens

    def logprob_count(self) -> int | None:
        if "message.output_text.logprobs" in (self.include or ()):
            return self.top_logprobs or 0
        return self.top_logprobs or None

    def own_form(self) -> tuple[str, Json] | None:
        form = self.text.format if self.text else None
        return ("text.format", form.form()) if form and form.type != "text" else None

    def _tool_rules(self) -> tuple[ReplyRules, list[str]]:
        choice, names = self.tool_choice or "auto", list(self.offered)
        if isinstance(choice, str):
            return ReplyRules.of(choice), names
        if choice.get("type") != "allowed_tools":
            return ReplyRules(function=_name_in(choice)), names
        listed = checks.items("tool_choice.tools", choice.get("tools"))
        allowed = {_name_in(tool) for tool in listed if isinstance(tool, dict) and "name" in tool}
        return ReplyRules.of(choice.get("mode") or "auto"), [x for x in names if x in allowed]

    def _messages(self) -> list[Json]:
        messages: list[Json] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            _add_item(messages, item)
        return messages


def _add_item(messages: list[Json], item: Item) -> None:
    """What hosted tools have left in a history is passed over."""
    match item.type or "message":
        case "message" if item.role == "assistant":
            add_to_assistant(messages, "content", text_of(_content(item.content)))
        case "message":
            role = checks.text("a message's role", item.role)
            messages.append({"role": role, "content": _content(item.content)})
        case "reasoning":
            if text := text_of(_content(item.content or item.summary)):
                add_to_assistant(messages, "reasoning", text)
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            call = tool_call(item.call_id or "", _full_name(item.name, item.namespace), arguments)
            add_to_assistant(messages, "tool_calls", call)
        case "function_call_output" | "custom_tool_call_output":
            content = _content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        case "item_reference" | "compaction":
            raise ValueError(f"this server stores nothing, so it cannot read an {item.type} item")


def _content(content: Any) -> Any:
    return list(_parts(content)) if isinstance(content, list) else content or ""


def _parts(parts: list[Any]) -> Iterator[Any]:
    for part in parts:
        is_text = isinstance(part, dict) and str(part.get("type")).endswith("_text")
        yield {"type": "text", "text": part.get("text") or ""} if is_text else part


def _as_function(name: str, tool: Tool) -> Json:
    """A custom tool is a function of one string. Its grammar is shown, and not enforced."""
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    description = tool.description or ""
    if definition := (tool.format or {}).get("definition"):
        description += f"\nThe input must follow this grammar:\n{definition}"
    return function_tool(name, description, FREE_TEXT, None)


def _name_in(choice: Json) -> str:
    return _full_name(choice.get("name"), choice.get("namespace"))


def _full_name(name: Any, namespace: Any) -> str:
    checks.text("a tool's name", name)
    return f"{namespace}__{name}" if namespace else name
