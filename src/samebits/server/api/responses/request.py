"""A Responses body, as a turn."""

import itertools
import re
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from ....chat.capabilities import effort_variables
from ....chat.turn import ChatTurn, ReplyRules
from ....journal.stored import Store
from ....util import checks
from ....util.fields import Count
from ...limits import MAX_MESSAGES
from ..bodies import LogprobCount, Strings, Tolerant
from ..encoding import Json
from ..events import EventRequest, function_tool, within_limits
from ..forms import ResponseFormat
from .history import earlier_items, resolved
from .items import Item, Tool, add_item, full_name

# Tools that OpenAI's servers run. Clients add them unasked, so they are passed over.
HOSTED_TOOLS = re.compile(
    "web_search.*|file_search|code_interpreter|image_generation|mcp|clock|programmatic_tool_calling"
)
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Offered(NamedTuple):
    tool: Tool
    namespace: str | None


class Reasoning(Tolerant):
    effort: str | None = None


class Text(Tolerant):
    format: ResponseFormat | None = None


class ResponsesRequest(EventRequest):
    input: Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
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
    previous_response_id: str | None = None
    conversation: str | None = None
    prompt: Any = None
    background: Any = None

    @field_validator("prompt", "background")
    @classmethod
    def _refuse(cls, value: Any) -> None:
        if value:
            raise ValueError("this server has no saved prompts and no background responses")

    @field_validator("conversation", mode="before")
    @classmethod
    def _read_the_id(cls, value: Any) -> Any:
        return value.get("id", value) if isinstance(value, dict) else value

    @model_validator(mode="before")
    @classmethod
    def _let_a_history_stand_alone(cls, body: Any) -> Any:
        if isinstance(body, dict) and (
            body.get("previous_response_id") or body.get("conversation")
        ):
            return body | {"input": body.get("input") or []}
        return body

    @field_validator("input", mode="before")
    @classmethod
    def _read_text_as_a_message(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @cached_property
    def offered(self) -> dict[str, Offered]:
        """The tools, by the name that the model sees. An input item may add or replace some."""
        added = (item.tools for item in self.input if item.adds_tools)
        return {k: x for tools in (self.tools, *added) for k, x in _offered(tools or []).items()}

    def with_history(self, store: Store | None) -> Self:
        earlier = earlier_items(store, self.previous_response_id, self.conversation)
        if not earlier and all(item.kind != "item_reference" for item in self.input):
            return self
        items = within_limits(itertools.chain(earlier, resolved(store, self.input)))
        return self.model_copy(update={"input": list(map(Item.model_validate, items))})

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
        for item in self.input:
            add_item(messages, item)
        return messages


def _offered(tools: list[Any]) -> dict[str, Offered]:
    found = [Offered(Tool.model_validate(tool), None) for tool in checks.items("tools", tools)]
    found += [Offered(inner, x.tool.name) for x in found for inner in x.tool.tools or ()]
    offered: dict[str, Offered] = {}
    for offer in found:
        if offer.tool.type in ("function", "custom"):
            if (name := full_name(offer.tool.name, offer.namespace)) in offered:
                raise ValueError(f"two tools are named {name!r}")
            offered[name] = offer
        elif offer.tool.type != "namespace" and not _is_hosted(offer.tool):
            raise ValueError(
                f"a tool of type {offer.tool.type[:100]!r} is not supported; describe it as a "
                "function or a custom tool"
            )
    return offered


def _is_hosted(tool: Tool) -> bool:
    if tool.type in ("tool_search", "video_read"):
        return tool.execution != "client"
    if tool.type == "shell":
        place = tool.environment.get("type") if isinstance(tool.environment, dict) else None
        return str(place).startswith("container")
    return bool(HOSTED_TOOLS.fullmatch(tool.type))


def _as_function(name: str, tool: Tool) -> Json:
    """A tool as a function.

    A custom tool becomes a function of one string, whose grammar is shown but not enforced.
    """
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    description = tool.description or ""
    if definition := (tool.format or {}).get("definition"):
        description += f"\nThe input must follow this grammar:\n{definition}"
    return function_tool(name, description, FREE_TEXT, None)


def _name_in(choice: Json) -> str:
    return full_name(choice.get("name"), choice.get("namespace"))
