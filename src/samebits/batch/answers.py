"""The answers within a result, and whether a request gives them again."""

from dataclasses import replace
from typing import Any

from ..engine.checked import ModelInfo
from .lines import Entry


def answers_in(body: dict[str, Any]) -> Any:
    """One for each choice, or each pooled input."""
    if "seed" in body:  # the one answer of Responses or of Messages
        own = {
            name: body[name]
            for name in ("seed", "token_ids", "stop_reason", "status")
            if name in body
        }
        return [own | {"blocks": body.get("output", body.get("content"))}]
    return body.get("data") or body.get("results") or body["choices"]


def to_repeat(entry: Entry, answers: Any, info: ModelInfo) -> Entry:
    """If it has no seed of its own, it takes the one that its first prompt drew."""
    body = dict(entry.body)
    if body.get("seed") in (None, -1) and answers[0].get("seed") is not None:
        body["seed"] = answers[0]["seed"]
    if body.get("model") not in list(info.named_adapters):
        body["model"] = None  # the model may have gone by another name
    return replace(entry, body=body)


def difference(old: Any, new: Any) -> list[str | int] | None:
    """The path to the first, if there is one.

    Later releases may add fields, and may mend those that are not part of an answer.
    """
    keys: list[Any]
    if isinstance(old, dict) and isinstance(new, dict):
        keys = [key for key in old if key not in ("id", "text_offset")]
        if missing := [key for key in keys if key not in new]:
            return missing[:1]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        keys = list(range(len(old)))
    else:
        return None if old == new else []
    for key in keys:
        if (path := difference(old[key], new[key])) is not None:
            return [key, *path]
    return None
