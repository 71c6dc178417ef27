"""A step's conversation as plain text, which stays the same however a client sends it back."""

import json
from collections.abc import Iterator
from typing import Any

import xxhash

from .steps import Answer, Json, Step

MESSAGE = "\x1e"  # starts each message, and ends the last
TITLE_LENGTH = 80


def messages_of(step: Step) -> list[Json]:
    """A chat's messages. Any other prompt counts as one message, whose role is "prompt"."""
    return step.source.get("messages") or [{"role": "prompt", "content": step.source["text"]}]


def reply_of(answer: Answer) -> Json:
    return answer.message or {"role": "answer", "content": answer.text}


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    if not isinstance(content, list):
        return str(content)
    return "".join(part.get("text") or _placeholder(part) for part in content)


def calls_of(message: Json) -> Iterator[tuple[str, str]]:
    """Each call's id, and the call as `name(key=value, ...)`, with strings as they are."""
    for call in message.get("tool_calls") or ():
        call = call if isinstance(call, dict) else {"name": call}
        function = call["function"] if isinstance(call.get("function"), dict) else call
        yield (
            str(call.get("id")),
            f"{function.get('name')}({_arguments(function.get('arguments'))})",
        )


def plain(message: Json, with_ids: bool = True) -> str:
    """A message without its reasoning and outer white space, which clients often drop."""
    calls = (f"\n{name}\n{call}" if with_ids else f"\n{call}" for name, call in calls_of(message))
    return f"{message['role']}\n{text_of(message).strip()}{''.join(calls)}\n"


def transcript(source: Json) -> str:
    if "messages" not in source:
        return str(source["text"])
    return "".join(MESSAGE + plain(message) for message in source["messages"]) + MESSAGE


def continuations(step: Step) -> set[str]:
    """The texts with which the transcript of a later turn may begin."""
    if "messages" not in step.source:
        return {step.source["text"] + answer.text for answer in step.answers if answer.text}
    messages = step.source["messages"]
    asked = transcript(
        {"messages": messages[: -1 if step.source["continue_final_message"] else None]}
    )
    # A client may also have edited the answer.
    return {f"{asked}assistant\n", *(asked + plain(reply_of(x)) + MESSAGE for x in step.answers)}


def answered_text(step: Step) -> str:
    replies = list(map(reply_of, step.answers))
    return "".join(f"{x.get('reasoning') or ''}\n{plain(x)}" for x in replies)


def title_of(step: Step) -> str:
    messages = messages_of(step)
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    return " ".join(text_of(first)[: 4 * TITLE_LENGTH].split())[:TITLE_LENGTH]


def _placeholder(part: Json) -> str:
    if "text" in part or "refusal" in part:
        return part.get("refusal") or ""
    image = next(
        (part[key] for key in ("image_url", "image", "image_pil", "url") if key in part), ""
    )
    url = image.get("url") if isinstance(image, dict) else image
    return f"[image {xxhash.xxh3_64_hexdigest(ascii(str(url).partition(',')[2]).encode())}]"


def _arguments(arguments: Any) -> str:
    try:
        given = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return str(arguments)
    if not isinstance(given, dict):
        return str(arguments or "")
    return ", ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in sorted(given.items())
    )
