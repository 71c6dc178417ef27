"""Finds out what a chat template can render, by rendering probes of tools and unusual histories."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from .formats import HERMES, CallFormat, call_format_of

Message = dict[str, Any]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Harmony's template writes any word, but its models know only these.
HARMONY_EFFORTS = ("low", "medium", "high")
PROPERTIES = {"text": {"type": "string", "description": "Any"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
FUNCTION = {"name": "probe", "description": "@described", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The template variables for a reasoning effort.

    Some templates read the effort, and others only whether to think.
    """
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def _say(role: str, content: str = "@") -> Message:
    return {"role": role, "content": content}


def _exchange(*ids: str, content: str = "", **others: str) -> list[Message]:
    """A probe conversation with tool calls and their results.

    Each call's argument is "@" and its id.
    """
    calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": "probe", "arguments": {"text": f"@{call_id}"}},
        }
        for call_id in ids
    ]
    results = [_say("tool", "@result") | {"tool_call_id": call_id} for call_id in ids]
    return [
        _say("user", "@asked"),
        _say("assistant", content) | others | {"tool_calls": calls},
        *results,
    ]


class TemplateCapabilities:
    """What a chat template can render.

    The defaults, which adapt nothing, apply if it fails on a plain message.
    """

    def __init__(
        self, source: str, render: Callable[[list[Message], Mapping[str, Any]], str]
    ) -> None:
        self._source, self._render = source, render

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The form in which the template writes tool calls, or None if that form is unknown."""
        _, _, call = self._text(_exchange("aaaaaaaaa"), TOOLS).rpartition("@asked")
        if found := self._described_format or call_format_of(call, self._source):
            is_known = self._knows_calls or found.takes_tools_as_message
            return found if is_known else HERMES
        return None if self.lists_tools else HERMES

    @cached_property
    def lists_tools(self) -> bool:
        if self._is_unknown:  # for example, a template that takes only parts
            return "tools" in self._source
        return self._shows("@described", [_say("user")], TOOLS)

    @cached_property
    def writes_calls(self) -> bool:
        """Whether the template renders calls.

        Some fail on object arguments, and some write calls only in place of content.
        """
        exchanges = (_exchange("aaaaaaaaa", content=content)[:2] for content in ("", "@"))
        return self._knows_calls and all(self._shows("@aaaaaaaaa", x, TOOLS) for x in exchanges)

    @cached_property
    def writes_results(self) -> bool:
        messages = _exchange("aaaaaaaaa")
        if not self.writes_calls:
            messages[1] = _say("assistant")
        return self._knows_calls and self._shows("@result", messages, TOOLS)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._shows("@bbbbbbbbb", _exchange("aaaaaaaaa", "bbbbbbbbb")[:2], TOOLS)

    @cached_property
    def takes_long_ids(self) -> bool:
        return self._shows("@call_", _exchange("call_" + "a" * 24)[:2], TOOLS)

    @cached_property
    def takes_content_beside_thoughts(self) -> bool:
        """Whether a message with calls may have both content and reasoning."""
        messages = _exchange("aaaaaaaaa", content="@", thinking="@", reasoning_content="@")
        return self._shows("@aaaaaaaaa", messages[:2], TOOLS)

    @cached_property
    def takes_system(self) -> bool:
        return self._shows("@told", [_say("system", "@told"), _say("user")])

    @cached_property
    def takes_developer(self) -> bool:
        """Whether a developer message is rendered. A template may name the role, yet drop it."""
        return self._shows("@told", [_say("developer", "@told"), _say("user")])

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether a later system message is rendered in its place.

        Moving it to the top would change the cached prefix.
        """
        turn = [_say("user"), _say("assistant", "@answered")]
        text = self._text([*turn, _say("system", "@told"), _say("user")])
        return self._is_unknown or "@told" in text.partition("@answered")[2]

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._shows("@again", [_say("user"), _say("user", "@again")])

    @cached_property
    def takes_user_after_result(self) -> bool:
        return self._shows("@again", [*_exchange("aaaaaaaaa"), _say("user", "@again")], TOOLS)

    @cached_property
    def takes_greeting(self) -> bool:
        """Whether the assistant may speak before the user has."""
        return self._shows("@greeted", [_say("assistant", "@greeted"), _say("user")])

    def nearest_effort(self, effort: Any) -> Any:
        """The nearest reasoning effort that the template takes; of two, the higher."""
        if effort not in EFFORTS or effort in self._efforts:
            return effort
        others = [x for x in reversed(self._efforts) if x != "none"] or [effort]
        return min(others, key=lambda x: abs(EFFORTS.index(x) - EFFORTS.index(effort)))

    @cached_property
    def _efforts(self) -> tuple[str, ...]:
        if (form := call_format_of(self._source)) and form.syntax == "harmony":
            return HARMONY_EFFORTS
        asked = [_say("user")]
        return tuple(
            x
            for x in EFFORTS
            if self._text(asked, add_generation_prompt=True, **effort_variables(x))
        )

    @cached_property
    def _described_format(self) -> CallFormat | None:
        form = call_format_of(self._source)
        return form if form and form.needs_description else None

    @property
    def _knows_calls(self) -> bool:
        return self.lists_tools or self._described_format is not None

    @cached_property
    def _is_unknown(self) -> bool:
        return "@asked" not in self._text([_say("user", "@asked")])

    def _shows(self, mark: str, messages: list[Message], tools: Any = None) -> bool:
        return self._is_unknown or mark in self._text(messages, tools)

    def _text(self, messages: list[Message], tools: Any = None, **variables: Any) -> str:
        try:
            return self._render(messages, {"tools": tools, **variables})
        except ValueError:
            return ""
