"""The items of a Responses input, as chat messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from ....chat.content import text_of
from ....chat.tools import dump
from ....util import checks
from ..bodies import Objects, Tolerant, must_be
from ..encoding import Json
from ..events import add_to_assistant, tool_call

# What OpenAI's own tools leave in a history.
HOSTED_ITEMS = re.compile(
    "(web_search|file_search|code_interpreter|image_generation|clock)_call(_output)?|mcp_.*"
    "|program(_output)?|current_time_reminder|reasoning_deadline"
)
# Calls that a client ran, each with the field that holds its arguments.
CLIENT_CALLS = {
    "shell_call": "action",
    "local_shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}

Content = Annotated[str | Objects, must_be("a string or a list of parts")]


class Tool(Tolerant):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "Annotated[list[Tool], Field(fail_fast=True)] | None" = None
    execution: str | None = None
    environment: Any = None


class Item(Tolerant):
    """An item of any type. Clients send back their own items with fields missing, or added."""

    type: str | None = None
    id: Any = None
    role: str | None = None
    content: Content | None = None
    summary: Objects | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None
    action: Any = None
    operation: Any = None
    author: str | None = None
    execution: str | None = None
    tools: Any = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    @property
    def adds_tools(self) -> bool:
        return self.type in ("additional_tools", "tool_search_output") and bool(self.tools)


def add_item(messages: list[Json], item: Item) -> None:
    """Translate an item, pass over what a hosted tool has left, and refuse anything else."""
    match kind := item.kind:
        case "message" if item.role == "assistant":
            add_to_assistant(messages, "content", text_of(_content(item.content)))
        case "message":
            checks.one_of(
                "a message's role", item.role, ("system", "developer", "user", "assistant")
            )
            messages.append({"role": item.role, "content": _content(item.content)})
        case "agent_message":
            heading = {"type": "text", "text": f"Message from {item.author or 'another agent'}:"}
            given = item.content if isinstance(item.content, list) else [_text(item.content)]
            messages.append({"role": "user", "content": [heading, *_parts(given)]})
        case "reasoning":
            if text := text_of(_content(item.content or item.summary)):
                add_to_assistant(messages, "reasoning", text)
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if kind == "function_call" else {"input": item.input}
            _add_call(messages, item, full_name(item.name, item.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            _add_result(messages, item, _content(item.output))
        case "additional_tools":
            pass  # its tools are listed with the request's own
        case "tool_search_call" | "tool_search_output" if item.execution != "client":
            pass
        case "tool_search_output":
            tools = map(Tool.model_validate, checks.items("an item's tools", item.tools or []))
            _add_result(messages, item, f"Tools found: {dump([tool.name for tool in tools])}")
        case _ if kind in CLIENT_CALLS:
            _add_call(messages, item, kind.removesuffix("_call"), getattr(item, CLIENT_CALLS[kind]))
        case "computer_call_output":
            _add_result(messages, item, [{"type": "image_url", "image_url": _screenshot(item)}])
        case _ if kind.removesuffix("_output") in CLIENT_CALLS:
            output = item.output or (item.model_extra or {}).get("status", "")
            _add_result(messages, item, output if isinstance(output, str) else dump(output))
        case "compaction":
            raise ValueError("an item of type compaction is OpenAI's own, and cannot be read here")
        case _ if not HOSTED_ITEMS.fullmatch(kind):
            raise ValueError(f"an input item of type {kind[:100]!r} is not supported")


def full_name(name: Any, namespace: Any) -> str:
    checks.text("a tool's name", name)
    return f"{namespace}__{name}" if namespace else name


def _add_call(messages: list[Json], item: Item, name: str, arguments: Any) -> None:
    add_to_assistant(messages, "tool_calls", tool_call(item.call_id or "", name, arguments))


def _add_result(messages: list[Json], item: Item, content: Any) -> None:
    messages.append({"role": "tool", "tool_call_id": item.call_id or item.id, "content": content})


def _screenshot(item: Item) -> Any:
    return item.output.get("image_url") if isinstance(item.output, dict) else None


def _content(content: Any) -> Any:
    return list(_parts(content)) if isinstance(content, list) else content or ""


def _parts(parts: list[Any]) -> Iterator[Any]:
    for part in parts:
        is_text = isinstance(part, dict) and str(part.get("type")).endswith("_text")
        yield _text(part.get("text")) if is_text else part


def _text(text: Any) -> Json:
    return {"type": "text", "text": text or ""}
