"""Tools, and how to tell a model of them: in the Hermes form, JSON between <tool_call> tags."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..util import checks
from .formats import CALL, CALL_END

EXAMPLE = '{"name": "its name", "arguments": {"a parameter": "its value"}}'
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class Functions:
    """Those that a reply may call."""

    schemas: dict[str, dict[str, Any]]  # of the parameters, by name
    required: bool  # the reply must be calls
    parallel: bool  # there may be several
    strict: tuple[str, ...] = ()  # those whose schemas must be enforced whole, or refused


def schemas_of(tools: list[Any]) -> dict[str, dict[str, Any]]:
    """Each function's parameter schema, by name."""
    schemas = {}
    for tool in tools:
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            checks.refuse("each tool", 'an object of type "function" with a function', tool)
        name = checks.text("a function's name", function.get("name"))
        if name in schemas:
            raise ValueError(f"two tools are named {name!r}")
        schemas[name] = function.get("parameters") or NO_PARAMETERS
        if not isinstance(schemas[name], dict):
            checks.refuse(f"the parameters of {name}", "a JSON schema", schemas[name])
    return schemas


def strict_names(tools: list[Any]) -> tuple[str, ...]:
    """The functions marked `strict`, among tools that `schemas_of` has accepted."""
    return tuple(
        function["name"]
        for function in (tool["function"] for tool in tools)
        if function.get("strict") is not None
        and checks.flag(f"strict of {function['name']}", function["strict"])
    )


def spell_out(messages: list[dict[str, Any]], tools: list[Any]) -> list[dict[str, Any]]:
    """Write tools, calls and results as plain text, for a template that would drop them."""
    plain = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            shown = {"name": function.get("name"), "arguments": function["arguments"]}
            parts.append(f"{CALL}\n{_dump(shown)}\n{CALL_END}")
        if role == "tool":
            role, parts = "user", ["<tool_response>", *parts, "</tool_response>"]
        plain.append(message | {"role": role, "content": "\n".join(filter(None, parts))})
    if tools:
        text = "\n".join(["You can call these functions:", *map(_dump, tools)])
        text += f"\n\nTo call one, answer with\n{CALL}\n{EXAMPLE}\n{CALL_END}"
        if plain[0]["role"] == "system":
            text = f"{plain.pop(0)['content']}\n\n{text}"
        plain.insert(0, {"role": "system", "content": text})
    return plain


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
