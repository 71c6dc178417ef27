"""A step's messages in the form of the API that its agent speaks, so that the agent can run on."""

import json
from collections.abc import Iterator
from typing import Any

from ..journal.steps import Json, Step
from ..journal.transcripts import text_of


def history_of(step: Step, has_instructions: bool) -> Any:
    """The `messages`, `input` or `prompt` that asks for this step again.

    A system prompt is left out where the agent sends it in a field of its own.
    """
    if "messages" not in step.source:
        return step.source.get("token_ids") or step.source["text"]
    messages = [{k: x for k, x in one.items() if x is not None} for one in step.source["messages"]]
    has_system = messages[0]["role"] == "system"
    if step.route == "/v1/responses":
        return [item for x in messages[has_system and has_instructions :] for item in _items(x)]
    if step.route == "/v1/messages":
        return list(map(_anthropic_message, messages[has_system:]))
    return messages


def _items(message: Json) -> Iterator[Json]:
    if message["role"] == "tool":
        output = _responses_content(message["content"])
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}
        return
    if thoughts := message.get("reasoning"):
        content = [{"type": "reasoning_text", "text": thoughts}]
        yield {"type": "reasoning", "summary": [], "content": content}
    if message.get("content") or message["role"] != "assistant":
        yield {"role": message["role"], "content": _responses_content(message["content"])}
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        yield {"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}


def _responses_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [part | {"type": "input_text"} if part["type"] == "text" else part for part in content]


def _anthropic_message(message: Json) -> Json:
    content = message.get("content") or []
    blocks = list(map(_block, content)) if isinstance(content, list) else [_text(text_of(message))]
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}
        return {"role": "user", "content": [result]}
    if thoughts := message.get("reasoning"):
        blocks.insert(0, {"type": "thinking", "thinking": thoughts, "signature": ""})
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": message["role"], "content": blocks}


def _block(part: Json) -> Json:
    if part["type"] == "text":
        return part
    return {"type": "image", "source": {"type": "url", "url": part["image_url"]}}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
