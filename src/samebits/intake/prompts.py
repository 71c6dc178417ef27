"""Reads the forms of a prompt into tokens and tiles."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..chat.content import NO_IMAGES
from ..chat.turn import ChatPrompt, ChatTurn, prepare_prompt
from ..config import EngineConfig
from ..params import LoRARequest
from ..util import checks
from ..util.cancellation import stop_if_cancelled
from ..util.errors import too_long
from .checked import CheckedPrompt, ModelInfo
from .images import ImageIntake
from .processor import Processor

KEYS = {"prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "multi_modal_uuids"}
PIECE = 1 << 18  # characters that are tokenised at a time, to check the length
MAX_EXTRA_TOKENS_PER_CUT = 64
MAX_TOKENS = 1 << 18  # the limit for a text that is only counted, or will be truncated


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A prompt as given, before tokenising. If it has tokens, its text is only reported back."""

    text: Any = None
    tokens: Any = None
    images: list[Any] | Mapping[int, Any] = field(default_factory=list)
    cache_salt: str | None = None

    @classmethod
    def of(cls, given: Any) -> "Prompt":
        if isinstance(given, Prompt):
            return given
        if isinstance(given, str):
            return cls(text=given)
        if checks.is_list_like(given):
            return cls(tokens=given)
        if not isinstance(given, Mapping) or not given.keys() & {"prompt", "prompt_token_ids"}:
            expected = "a string, token ids, or a dict with prompt or prompt_token_ids"
            checks.refuse("a prompt", expected, given)
        if unknown := given.keys() - KEYS:
            raise ValueError(f"a prompt has the unknown key {unknown.pop()!r}")
        return cls(
            text=given.get("prompt"),
            tokens=given.get("prompt_token_ids"),
            images=_images_in(given.get("multi_modal_data") or {}),
            cache_salt=given.get("cache_salt"),
        )


class PromptReader:
    def __init__(self, info: ModelInfo, processor: Processor, config: EngineConfig) -> None:
        self._info, self.tokenizer, self.template = info, processor.tokenizer, processor.template
        self.adapter, self.images = info.adapter, None
        self.lora_request: LoRARequest | None = None  # the request that named the adapter
        if processor.tiler:
            self.images = ImageIntake(processor.tiler, self.tokenizer, config, info.max_model_len)

    def render(self, turn: ChatTurn, cache_salt: str | None = None) -> tuple[Prompt, ChatPrompt]:
        placeholder = self.images.placeholder if self.images else None
        chat = prepare_prompt(turn, self.template, placeholder)
        return Prompt(text=chat.text, images=chat.images, cache_salt=cache_salt), chat

    def read(
        self, prompt: Prompt, priority: int, add_special_tokens: bool, must_fit: bool
    ) -> CheckedPrompt:
        """Tokenise a prompt, and place its images. The caller checks the exact length."""
        stop_if_cancelled()
        tokens, salt = prompt.tokens, prompt.cache_salt
        if tokens is None:
            text = checks.text("the prompt", prompt.text)
            tokens = self.encode(text, add_special_tokens, must_fit)
        checked = CheckedPrompt(
            text=prompt.text,
            tokens=checks.token_ids("the prompt", tokens, self._info.vocab),
            priority=checks.integer("priority", priority),
            cache_salt=None if salt is None else checks.text("cache_salt", salt),
            adapter=self.adapter,
            lora_request=self.lora_request,
        )
        if not prompt.images:
            return checked
        if not self.images:
            raise ValueError(f"the prompt has an image, but {NO_IMAGES}")
        tokens, tiles = self.images.place(checked, prompt.images)
        tokens = checks.token_ids("the prompt", tokens, self._info.vocab)
        return replace(checked, tokens=tokens, tiles=tiles)

    def encode(self, text: str, add_special_tokens: bool, must_fit: bool = False) -> list[int]:
        """Tokenise a text. A text that is far too long is refused before all of it is tokenised."""
        longest = self._info.max_model_len
        most, count = longest if must_fit else max(longest, MAX_TOKENS), 0
        for start in range(0, len(text) - PIECE, PIECE):
            stop_if_cancelled()
            count += (
                len(self.tokenizer.encode(text[start : start + PIECE], False))
                - MAX_EXTRA_TOKENS_PER_CUT
            )
            if count > most and must_fit:
                raise too_long(longest, f"{len(text)} characters, and more than {count} tokens")
            if count > most:
                raise ValueError(f"the text is longer than the limit of {most} tokens")
        return self.tokenizer.encode(text, add_special_tokens) if text else []


def refuse_to_cut_images(prompt: CheckedPrompt, kept: int) -> None:
    if prompt.tiles and len(prompt.tokens) > kept:
        raise ValueError(
            f"truncate_prompt_tokens would cut the prompt from {len(prompt.tokens)} to {kept} "
            "tokens, but a prompt with images cannot be cut"
        )


def _images_in(data: Any) -> list[Any]:
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        checks.refuse("multi_modal_data", 'a dict whose only key is "image"', data)
    images = data.get("image", [])
    return list(images) if isinstance(images, list | tuple) else [images]
