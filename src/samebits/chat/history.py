"""Reads a conversation leniently, and rewrites what its template would refuse or drop.

Each change looks only at a message and its neighbours, so a later turn extends an earlier prompt.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..util import checks
from .capabilities import Message, TemplateCapabilities
from .content import ImageParts, text_of
from .formats import HERMES
from .tools import describe_tools, dump, write_calls

# Templates differ in which key they read.
REASONING = ("reasoning_content", "thinking", "reasoning")


def plain_message(message: Any) -> Message:
    """A message as a dict without nulls.

    It may be given as a dict or as a client library's object.
    """
    if hasattr(message, "model_dump"):
        message = message.model_dump()
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.refuse("each message", "an object with a role", message)
    plain = {key: value for key, value in message.items() if value is not None}
    if given := [plain[key] for key in REASONING if key in plain]:
        return {"thinking": given[0], **plain, "reasoning_content": given[0]}
    return plain


def normalise(message: Any, source: str, images: ImageParts | None) -> Message:
    """Put a message in the form that templates expect."""
    plain = plain_message(message)
    if plain["role"] == "developer" and "developer" not in source:
        plain["role"] = "system"
    if "content" not in plain and plain["role"] != "assistant":
        raise ValueError(f"a {plain['role']} message has no content")
    plain["content"] = text_of(
        plain.get("content", plain.get("refusal", "")), images, plain["role"] == "tool"
    )
    if reasoning := plain.get("reasoning") or plain.get("reasoning_content"):
        plain |= dict.fromkeys(REASONING, reasoning)
    if calls := checks.items("tool_calls", plain.pop("tool_calls", [])):
        plain["tool_calls"] = [_decode_call(call) for call in calls]
    return plain


def adapt(
    messages: list[Message], tools: list[Any], capabilities: TemplateCapabilities
) -> list[Message]:
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _adapt_calls(messages, capabilities)
    if tools and not capabilities.lists_tools:
        messages = _with_tools(messages, tools, capabilities)
    messages = list(_adapt_instructions(messages, capabilities))
    messages = list(_with_empty_turns(messages, capabilities))
    repeats = any(a["role"] == b["role"] != "tool" for a, b in itertools.pairwise(messages))
    return (
        _join_repeats(messages) if repeats and not capabilities.takes_repeated_roles else messages
    )


def _decode_call(call: Any) -> Any:
    """A call with its arguments as an object.

    Clients send JSON text, which templates would encode again.
    """
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        checks.refuse("each tool call", "an object with a function", call)
    arguments = call["function"].get("arguments") or {}
    try:
        for _ in range(2):  # some encode them twice
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # a call that a token limit cut; the model may try again
        arguments = {"invalid_json": arguments}
    if not isinstance(arguments, Mapping):
        arguments = {} if arguments is None else {"value": arguments}
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _adapt_calls(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    form = capabilities.call_format or HERMES
    if form.frame and form.frame.is_numbered:
        _number_ids(messages)
    for message in messages:
        if "tool_calls" in message and not capabilities.writes_calls:
            written = write_calls(form, [call["function"] for call in message.pop("tool_calls")])
            message["content"] = _joined("\n", message["content"], written)
        elif message["role"] == "tool" and form.takes_tools_as_message:
            message["role"] = "tool_response"
        elif message["role"] == "tool" and not capabilities.writes_results:
            written = _joined("\n", "<tool_response>", message["content"], "</tool_response>")
            message |= {"role": "user", "content": written}
        if (
            "tool_calls" in message
            and "thinking" in message
            and not capabilities.takes_content_beside_thoughts
        ):
            thoughts = _joined("\n\n", str(message["thinking"]), message["content"])
            message |= dict.fromkeys(REASONING, thoughts) | {"content": ""}
        if capabilities.writes_calls and not (capabilities.takes_long_ids or form.frame):
            _shorten_ids(message)
    if capabilities.writes_calls and not capabilities.takes_parallel_calls:
        return list(_one_call_a_turn(messages))
    return messages


def _number_ids(messages: list[Message]) -> None:
    """Give calls the ids that Kimi writes. Its template shows a call's name only through the id."""
    numbers, ids = itertools.count(), {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            numbered = f"functions.{call['function'].get('name')}:{next(numbers)}"
            ids[str(call.get("id"))], call["id"] = numbered, numbered
        if (answered := str(message.get("tool_call_id"))) in ids:
            message["tool_call_id"] = ids[answered]


def _shorten_ids(message: Message) -> None:
    """Shorten call ids to the nine letters or digits that Mistral's templates demand."""

    def short(given: Any) -> str:
        if re.fullmatch("[a-zA-Z0-9]{9}", str(given)):
            return str(given)
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    for call in message.get("tool_calls", ()):
        call["id"] = short(call.get("id"))
    if message["role"] == "tool":
        message["tool_call_id"] = short(message.get("tool_call_id"))


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Split parallel calls into one turn each, with each call just before its result."""
    later: dict[str, Any] = {}

    def turn(key: str) -> Message:
        return {"role": "assistant", "content": "", "tool_calls": [later.pop(key)]}

    for message in messages:
        if message["role"] != "tool":
            yield from map(turn, list(later))
        elif (key := str(message.get("tool_call_id"))) in later:
            yield turn(key)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = calls[:1]
            for index, call in enumerate(calls[1:]):
                key = str(call.get("id"))
                later[f"{key} {index}" if key in later else key] = call
        yield message
    yield from map(turn, list(later))


def _with_tools(
    messages: list[Message], tools: list[Any], capabilities: TemplateCapabilities
) -> list[Message]:
    system = messages[0] if messages[0]["role"] == "system" else None
    others = messages[1:] if system else messages
    if capabilities.call_format and capabilities.call_format.takes_tools_as_message:
        listed = [
            tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in tools
        ]
        return [(system or {"role": "system", "content": ""}) | {"tools": dump(listed)}, *others]
    text = describe_tools(tools, capabilities.call_format or HERMES)
    return [
        {"role": "system", "content": f"{system['content']}\n\n{text}" if system else text},
        *others,
    ]


def _adapt_instructions(
    messages: list[Message], capabilities: TemplateCapabilities
) -> Iterator[Message]:
    """Turn the system messages that a template would refuse into user messages."""
    if not capabilities.takes_developer:
        messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
    roles = ("system", "developer")
    leading = list(itertools.takewhile(lambda message: message["role"] in roles, messages))
    others = messages[len(leading) :]
    if len(leading) > 1 and not capabilities.takes_later_system:
        leading = [leading[0] | {"content": _joined("\n\n", *(x["content"] for x in leading))}]
    for message in leading:
        yield message if capabilities.takes_system else message | {"role": "user"}
    for message in others:
        is_refused = message["role"] in roles and not capabilities.takes_later_system
        yield message | {"role": "user"} if is_refused else message


def _with_empty_turns(
    messages: list[Message], capabilities: TemplateCapabilities
) -> Iterator[Message]:
    """Insert empty turns where a template demands that user and assistant alternate."""
    before: str | None = None  # the latest role, not counting system messages
    for message in messages:
        role = message["role"]
        if (before, role) == (None, "assistant") and not capabilities.takes_greeting:
            yield {"role": "user", "content": ""}
        elif (before, role) == ("tool", "user") and not capabilities.takes_user_after_result:
            yield {"role": "assistant", "content": ""}
        before = before if role in ("system", "developer") else role
        yield message


def _join_repeats(messages: list[Message]) -> list[Message]:
    joined = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        repeats = list(run)
        if role == "tool" or any("tool_calls" in message for message in repeats[:-1]):
            joined += repeats
        else:
            joined.append(
                repeats[-1] | {"content": _joined("\n\n", *(x["content"] for x in repeats))}
            )
    return joined


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
