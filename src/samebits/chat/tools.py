"""Tool definitions, and how to write tools and calls for a template that cannot."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..util import checks
from .formats import HERMES, CallFormat

EXAMPLE = '{"name": "its name", "arguments": {"a parameter": "its value"}}'
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class Functions:
    """The functions that a reply may call."""

    schemas: dict[str, dict[str, Any]]  # each function's parameter schema
    required: bool  # the reply must be calls
    parallel: bool  # there may be several
    strict: tuple[str, ...] = ()  # functions whose schemas must be enforced whole, or refused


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


def simpler_forms(tools: list[Any]) -> Iterator[list[Any]]:
    """The same tools for a template that expects optional fields, or that fails on a schema."""
    functions = [tool.get("function") if isinstance(tool, Mapping) else None for tool in tools]
    for simplify in (_completed, _with_schema_as_text):
        if functions and all(isinstance(function, Mapping) for function in functions):
            yield [{"type": "function", "function": simplify(x)} for x in functions]


def _completed(function: Any) -> dict[str, Any]:
    """The function with a description and a schema of parameters, which may be empty."""
    given = function.get("parameters")
    schema = {"type": "object", "properties": {}} | (given if isinstance(given, dict) else {})
    if isinstance(schema["properties"], dict):
        schema["properties"] = {k: _completed_parameter(x) for k, x in schema["properties"].items()}
    return {**function, "description": function.get("description") or "", "parameters": schema}


def _completed_parameter(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    default = schema.get("default", "")
    is_joined_as_text = schema.keys() & {"enum", "oneOf"} and not isinstance(default, str)
    return {"description": ""} | schema | ({"default": dump(default)} if is_joined_as_text else {})


def _with_schema_as_text(function: Any) -> dict[str, Any]:
    schema = f"Its arguments follow this JSON schema: {dump(function.get('parameters') or {})}"
    description = f"{function.get('description') or ''}\n{schema}".lstrip()
    return _completed({**function, "description": description, "parameters": None})


def describe_tools(tools: list[Any], form: CallFormat) -> str:
    text = "\n".join(["You can call these functions:", *map(dump, tools)])
    example = f"{HERMES.start}\n{EXAMPLE}\n{HERMES.end}"
    if form.needs_description:
        example = write_calls(form, [{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
    return f"{text}\n\nTo call one, answer with\n{example}"


def write_calls(form: CallFormat, functions: list[Mapping[str, Any]]) -> str:
    """Write calls as text in a JSON or Python form. Each function has a name and arguments."""
    if (frame := form.frame) and not frame.pairs:
        bodies = (f"{x.get('name')}{frame.after_name}{dump(x['arguments'])}" for x in functions)
        framed = (f"{frame.before_name}{body}{frame.after_call}" for body in bodies)
        return f"{form.start}{(form.separator or '').join(framed)}{form.end}"
    if form.syntax not in ("json", "python"):
        form = HERMES
    calls = [
        _write_call(form, function.get("name"), function["arguments"]) for function in functions
    ]
    if form.is_list:
        calls = [f"[{', '.join(calls)}]"]
    return "\n".join(f"{form.start}{form.padding}{x}{form.padding}{form.end}" for x in calls)


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_call(form: CallFormat, name: Any, arguments: Any) -> str:
    if form.syntax == "json" or not isinstance(arguments, Mapping):
        return dump({"name": name, form.arguments_key: arguments})
    values = {key: dump(x) if isinstance(x, str) else repr(x) for key, x in arguments.items()}
    return f"{name}({', '.join(f'{key}={value}' for key, value in values.items())})"
