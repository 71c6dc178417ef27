"""Keeps API keys out of a record: a body's credentials, and a key that a text spells out."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from .steps import Json, Step, encode

MIN_KEY_LENGTH = 8  # a shorter key, such as "none", is an ordinary word
REDACTED = "[redacted]"
CREDENTIAL = re.compile(r"(?i).*(api.?key|authorization|access.?token|secret|password|headers).*")
HOLDERS = ("metadata", "extra_body", "tools", "mcp_servers")  # objects that may hold credentials


def without_credentials(body: Any) -> Any:
    """A body without fields such as `api_key`, or a hosted tool's `authorization`."""
    if isinstance(body, list):
        return list(map(without_credentials, body))
    if not isinstance(body, dict):
        return body
    return {
        name: without_credentials(value) if name in HOLDERS else value
        for name, value in body.items()
        if not CREDENTIAL.fullmatch(name[:100])
    }


def spells_a_key(value: Any, keys: Collection[str]) -> bool:
    spellings = [encode(key)[1:-1] for key in keys if len(key) >= MIN_KEY_LENGTH]
    text = encode(value) if spellings else b""
    return any(spelling in text for spelling in spellings)


def without_keys(value: Any, keys: Collection[str]) -> Any:
    """A JSON value whose strings have a placeholder in place of each key."""
    if isinstance(value, dict):
        return {without_keys(name, keys): without_keys(x, keys) for name, x in value.items()}
    if isinstance(value, list):
        return [without_keys(x, keys) for x in value]
    for key in keys if isinstance(value, str) else ():
        if len(key) >= MIN_KEY_LENGTH:
            value = value.replace(key, REDACTED)
    return value


def redacted(step: Step, keys: Collection[str]) -> Step:
    """A step that gives no key away. Token ids would, so a step that spells one loses them."""
    request = without_credentials(step.request)
    if not spells_a_key(
        [step.source, step.params, [(x.text, x.message) for x in step.answers]], keys
    ):
        has_key = spells_a_key(request, keys)
        return replace(step, request=without_keys(request, keys) if has_key else request)
    untokenised: Json = {"token_ids": [], "tokens": [], "logprobs": [], "top_logprobs": None}
    step = replace(
        step,
        request=None,
        source={name: value for name, value in step.source.items() if name != "token_ids"},
        prompt_token_ids=[],
        prompt_logprobs=None,
        answers=[replace(answer, **untokenised) for answer in step.answers],
        is_redacted=True,
    )
    hidden = {
        name: without_keys(step.as_json()[name], keys) for name in ("source", "params", "answers")
    }
    return Step.from_json(step.as_json() | hidden)
