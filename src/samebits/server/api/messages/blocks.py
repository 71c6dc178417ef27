"""The content blocks of a Messages body, as chat messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from ....chat.content import text_of
from ....chat.tools import dump
from ....util import checks
from ..bodies import Tolerant
from ..encoding import Json
from ..events import add_to_assistant, tool_call

# Claude Code's first line varies from request to request, and would defeat the prefix cache.
BILLING_LINE = r"x-anthropic-billing-header[^\r\n]*(\r\n|\r|\n|\Z)"
# What Anthropic's own tools leave in a history, and what only its servers can read.
HOSTED_BLOCKS = re.compile(r"(server|mcp)_tool_\w+|\w+_tool_result|redacted_thinking|fallback")
UNREADABLE_DOCUMENT = "[A document that this model cannot read]"


class Block(Tolerant):
    """A block of any type."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: Any = None
    is_error: bool | None = None
    source: Any = None
    title: str | None = None
    context: str | None = None


Content = str | Annotated[list[Block], Field(fail_fast=True)]


class Message(Tolerant):
    role: Literal["user", "assistant", "system"]
    content: Content


def add_message(messages: list[Json], message: Message) -> None:
    blocks = [x for x in _blocks(message.content) if not HOSTED_BLOCKS.fullmatch(x.type)]
    if message.role == "assistant":
        for block in blocks:
            _add_answer(messages, block)
        return
    said: list[Json] = []
    for block in blocks:
        if block.type == "tool_result":
            parts = [_text("Error:")] if block.is_error else []
            parts += _all_parts(block.content or [], in_result=True)
            messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": parts})
        elif block.type == "text" and block.text:
            start = "(?m)^" if message.role == "system" else r"\A"
            if text := re.sub(start + BILLING_LINE, "", block.text):
                said.append(_text(text))
        else:
            said += _parts(block, in_result=False)
    if said:
        messages.append({"role": message.role, "content": said})


def _add_answer(messages: list[Json], block: Block) -> None:
    if block.type == "tool_use":
        name = checks.text("the name of a tool_use block", block.name)
        add_to_assistant(messages, "tool_calls", tool_call(block.id or "", name, block.input))
    elif block.type == "thinking":
        if block.thinking:
            add_to_assistant(messages, "reasoning", block.thinking)
    elif text := text_of(list(_parts(block, in_result=False))):
        add_to_assistant(messages, "content", text)


def _blocks(content: Any) -> list[Block]:
    if isinstance(content, str):
        return [Block(type="text", text=content)]
    return list(map(Block.model_validate, checks.items("a block's content", content)))


def _all_parts(content: Any, in_result: bool) -> Iterator[Json]:
    return (part for block in _blocks(content) for part in _parts(block, in_result))


def _parts(block: Block, in_result: bool) -> Iterator[Json]:
    """A block's content as chat parts.

    Unreadable content in a tool's result gets a placeholder, since the result stays in the history.
    """
    source = block.source if isinstance(block.source, dict) else {}
    origin = block.source if isinstance(block.source, str) else None
    heading = {"Title": block.title, "Source": origin, "Context": block.context}
    if lines := [f"{label}: {value}\n" for label, value in heading.items() if value]:
        yield _text("".join(lines))
    match block.type, source.get("type"):
        case "text", _:
            yield _text(block.text or "")
        case "image", _:
            url = (
                source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
            )
            yield {"type": "image_url", "image_url": url}
        case "document", "text":
            yield _text(source.get("data"))
        case "document", "content":
            yield from _all_parts(source.get("content") or [], in_result)
        case "document", _ if in_result:
            yield _text(UNREADABLE_DOCUMENT)
        case "document", kind:
            checks.refuse("the source of a document", '"text" or "content"', kind)
        case "search_result" | "compaction", _:
            yield from _all_parts(block.content or [], in_result)
        case "tool_reference", _:
            yield _text(f"Tool: {block.tool_name}")
        case "browser_state", _:
            yield _text(dump(block.model_dump(exclude_none=True, exclude={"cache_control"})))
        case _:
            raise ValueError(f"a block of type {block.type[:100]!r} is not supported here")


def _text(text: Any) -> Json:
    return {"type": "text", "text": text}
