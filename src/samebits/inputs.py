"""The forms of a prompt besides a string. Both are plain dicts."""

from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only reported back
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
