"""Turns a text, or a pair of texts, into the tokens that a model was trained to pool."""

import functools
import itertools
import re
from collections import abc
from typing import NamedTuple

from ..checkpoints.config.transformer_module import InputForm
from ..params import PoolingParams
from ..text.pairs import Frame, truncate
from ..util import checks
from .checked import PoolingInfo
from .prompts import MAX_EXTRA_TOKENS_PER_CUT, PromptReader

PAIR_ROLES = ("query", "document")
# sentence-transformers uses these patterns to detect a template that reads a content's parts.
READS_PARTS = re.compile(r"""content\[0\]|\.type|'type'|"type"|message\.content\[""")

Limits = abc.Sequence[int | None]  # the most tokens of each text


class Encoded(NamedTuple):
    tokens: list[int]
    types: list[int]
    skipped: int = 0  # the leading tokens that pooling leaves out


class TextEncoder:
    """Encodes the texts of one request. A text that many pairs share is tokenised only once."""

    def __init__(self, info: PoolingInfo, prompts: PromptReader, params: PoolingParams) -> None:
        self._modules, self._form = info.modules, info.modules.form or InputForm()
        self._prompts = prompts
        self._tokenizer = prompts.tokenizer
        self._template = prompts.template
        self._kept, self._side = params.truncate_prompt_tokens, str(params.truncation_side)
        self._pair_template = self._template.sources.get("rerank") if info.labels else None
        self._tokens = functools.lru_cache(2)(self._tokens_afresh)
        self._frame = functools.cache(functools.partial(Frame, self._tokenizer))
        self._head = functools.lru_cache(2)(self._head_afresh)

    def encode(self, texts: list[str], add_special_tokens: bool, limits: Limits = ()) -> Encoded:
        texts = [checks.text("the prompt", text) for text in texts]
        limits = limits or [None] * len(texts)
        if self._form.messages or (self._pair_template and len(texts) == 2):
            return Encoded(self._through_template(texts, limits), [])
        return self._framed(texts, add_special_tokens and self._form.special_tokens, limits)

    def _framed(self, texts: list[str], add_special_tokens: bool, limits: Limits) -> Encoded:
        """Encode texts between the tokenizer's special tokens.

        Truncation keeps the special tokens.
        """
        prompt = self._modules.prompt
        texts = [prompt + texts[0], *texts[1:]]
        encoded = [self._tokens(*pair) for pair in zip(texts, limits, strict=True)]
        frame = self._frame(len(texts), add_special_tokens)
        if self._kept:
            room = checks.integer("truncate_prompt_tokens", self._kept, frame.specials + 1)
            encoded = truncate(encoded, room - frame.specials, self._side)
        tokens, types = frame.around(encoded)
        if not self._modules.skips_prompt:
            return Encoded(tokens, types)
        # As sentence-transformers counts: the prompt alone, less a special token at its end.
        alone, _ = self._frame(1, add_special_tokens).around([self._tokens(prompt, None)])
        return Encoded(tokens, types, len(alone) - (alone[-1] in self._tokenizer.special))

    def _tokens_afresh(self, text: str, limit: int | None) -> list[int]:
        text = text.lower() if self._modules.lower_case else text
        tokens = self._prompts.encode(text, False, must_fit=not (self._kept or limit))
        return tokens[: limit or None]

    def _through_template(self, texts: list[str], limits: Limits) -> list[int]:
        """Encode texts through a template.

        Truncation keeps what the template writes after the last text.
        """
        if self._kept and self._side == "right":  # no later token of a text can be kept
            limits = [
                min(limit or 2**31, self._kept + MAX_EXTRA_TOKENS_PER_CUT) for limit in limits
            ]
        if self._form.messages and len(texts) == 2 and not self._shows_pairs:
            raise ValueError("the chat template drops the roles query and document of a pair")
        cut = [self._head(x, limit) if limit else x for x, limit in zip(texts, limits, strict=True)]
        tokens = self._rendered(cut)
        if not self._kept or len(tokens) <= self._kept:
            return tokens
        [tokens] = truncate([tokens], self._kept, self._side)
        endings = [self._rendered([filler] * len(texts))[::-1] for filler in ("0", "1 2 3 4")]
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*endings, strict=False))
        suffix = [token for token, _ in shared][: self._kept][::-1]
        return [*tokens[: self._kept - len(suffix)], *suffix]

    @functools.cached_property
    def _shows_pairs(self) -> bool:
        return (
            self._rendered(["1", "0"]) != self._rendered(["0", "0"]) != self._rendered(["0", "1"])
        )

    def _head_afresh(self, text: str, count: int) -> str:
        """The part of a text that its first `count` tokens cover."""
        if len(self._prompts.encode(text, False)) <= count:
            return text
        [encoding] = self._tokenizer.library.encode_batch([text], add_special_tokens=False)
        return text[: encoding.offsets[count - 1][1]]

    def _rendered(self, texts: list[str]) -> list[int]:
        if self._form.messages:
            text = self._as_messages(texts)
        else:
            named = dict(zip(PAIR_ROLES, texts, strict=True))
            text = re.sub(r"\{(query|document)\}", lambda x: named[x[1]], str(self._pair_template))
        return self._prompts.encode(text, False, must_fit=not self._kept)

    def _as_messages(self, texts: list[str]) -> str:
        source, form = self._template.source(), self._form.messages
        has_parts = form == "structured" or (form == "auto" and READS_PARTS.search(source))
        said = [("system", self._modules.prompt)] if self._modules.prompt else []
        said += zip(PAIR_ROLES if len(texts) == 2 else ["user"], texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}
            for role, text in said
        ]
        variables = {"add_generation_prompt": False, **self._form.template_variables}
        return self._template.fill(source, messages, variables)
