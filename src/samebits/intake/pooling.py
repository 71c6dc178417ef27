"""Checks requests to embed, classify and score."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backends.specs import Array
from ..checkpoints.config.pooling import Rows
from ..params import PoolingParams, PoolingTask
from ..text.pairs import Frame, truncate
from ..text.tokenizer import Tokenizer
from ..util import checks
from ..util.errors import naming
from .checked import CheckedPooling, CheckedPrompt, ModelInfo
from .pooling_texts import Encoded, TextEncoder
from .prompts import Prompt, PromptReader, refuse_to_cut_images
from .vectors import cosine


@dataclass(frozen=True)
class CheckedScoring:
    requests: list[CheckedPooling]
    sources: list[tuple[int, ...]]  # each score's requests: one for a pair, or one for each text

    def scores(self, results: list[Array]) -> list[Array]:
        """The scores, computed from each request's pooled data."""
        return [
            np.array([cosine(*(results[i] for i in indices))], np.float32)
            if indices[1:]
            else results[indices[0]]
            for indices in self.sources
        ]


class PoolingIntake:
    def __init__(self, info: ModelInfo, tokenizer: Tokenizer, prompts: PromptReader) -> None:
        self._model, self._longest, self.info = info, info.max_model_len, info.pooling
        self._tokenizer, self._prompts = tokenizer, prompts

    def check_params(self, params: Any, task: PoolingTask | None = None) -> PoolingParams:
        """A checked copy of the parameters, with every default filled in."""
        info = self.info
        if info.modules.obstacle:
            raise ValueError(info.modules.obstacle)
        if not isinstance(params, PoolingParams | None):
            checks.refuse("pooling_params", "a PoolingParams", params)
        params = replace(params) if params else PoolingParams()
        if task and params.task not in (None, task):
            checks.refuse("task", f"{task!r} here", params.task)
        params.task = task or params.task or info.tasks[0]
        if params.task not in info.tasks:
            raise ValueError(f"this model cannot {params.task}; its tasks: {', '.join(info.tasks)}")
        if params.dimensions and info.labels:
            raise ValueError("dimensions applies to embeddings, and this model is a classifier")
        if not info.labels:
            width = info.row_width if params.task == "token_embed" else info.width
            dimensions = params.dimensions or info.modules.dimensions or width
            params.dimensions = checks.integer("dimensions", dimensions, 1, width)
        if params.use_activation is None:
            params.use_activation = info.use_activation
        params.truncate_prompt_tokens = params.truncate_prompt_tokens or info.truncate_prompt_tokens
        if params.truncate_prompt_tokens == -1:
            params.truncate_prompt_tokens = self._longest
        if (params.truncate_prompt_tokens or 0) > self._longest:
            expected = f"at most max_model_len ({self._longest}), or -1"
            checks.refuse("truncate_prompt_tokens", expected, params.truncate_prompt_tokens)
        if params.truncation_side is None:
            is_left = self._tokenizer.config.get("truncation_side") == "left"
            params.truncation_side = "left" if is_left else "right"
        return params

    def check(
        self, given: Any, params: PoolingParams, priority: int = 0, add_special_tokens: bool = True
    ) -> CheckedPooling:
        """Check one input. `params` must come from `check_params`."""
        prompt, kept = Prompt.of(given), params.truncate_prompt_tokens
        encoded = Encoded([], [])
        if prompt.tokens is None and not prompt.images:
            encoder = TextEncoder(self.info, self._prompts, params)
            encoded = encoder.encode([prompt.text], add_special_tokens)
            prompt = replace(prompt, tokens=encoded.tokens)
        read = self._prompts.read(prompt, priority, add_special_tokens, must_fit=True)
        if kept and len(read.tokens) > kept:
            refuse_to_cut_images(read, kept)
            [tokens] = truncate([read.tokens], kept, str(params.truncation_side))
            read = replace(read, tokens=tokens)
        return self._request(read, encoded, params)

    def has_special_tokens(self, tokens: list[int]) -> bool:
        """Whether token ids have what this model's tokenizer puts around a text, at either end."""
        form = self.info.modules.form
        if not self._tokenizer.present or (form and (form.messages or not form.special_tokens)):
            return True
        framed, _ = Frame(self._tokenizer, 1, add_special_tokens=True).around([[-1]])
        ends = [(framed[at], tokens[at]) for at in (0, -1) if framed[at] >= 0]
        return not ends or any(expected == given for expected, given in ends)

    def check_scoring(
        self,
        queries: Any,
        documents: Any,
        params: Any,
        priority: int = 0,
        cache_salt: Any = None,
        limits: tuple[int | None, int | None] = (None, None),
    ) -> CheckedScoring:
        """Check a request to score query and document pairs.

        A classifier reads each pair together. For any other model the score is the cosine. `limits`
        are the most tokens kept of a query and of a document.
        """
        queries, documents = _texts("the query", queries), _texts("the documents", documents)
        if len(queries) not in (1, len(documents)):
            raise ValueError(
                f"give one query, or one for each of the {len(documents)} documents, not "
                f"{len(queries)}"
            )
        if len(self.info.labels) > 1:
            raise ValueError(f"a score needs one label, but this model has {len(self.info.labels)}")
        params = self.check_params(params, "classify" if self.info.labels else "embed")
        encoder = TextEncoder(self.info, self._prompts, params)
        texts = zip(queries * (len(documents) // len(queries)), documents, strict=True)
        pairs = [tuple(zip(pair, limits, strict=True)) for pair in texts]
        inputs = [[pair] if self.info.labels else [pair[:1], pair[1:]] for pair in pairs]
        places: dict[tuple[tuple[str, int | None], ...], int] = {}
        requests: list[CheckedPooling] = []
        for index, group in enumerate(inputs):
            for one in (one for one in group if one not in places):
                with naming("pair", index):
                    places[one] = len(requests)
                    encoded = encoder.encode([text for text, _ in one], True, [x for _, x in one])
                    requests.append(self._check_encoded(encoded, params, priority, cache_salt))
        return CheckedScoring(requests, [tuple(places[one] for one in group) for group in inputs])

    def _check_encoded(
        self, encoded: Encoded, params: PoolingParams, priority: int, cache_salt: Any
    ) -> CheckedPooling:
        prompt = Prompt(tokens=encoded.tokens, cache_salt=cache_salt)
        request = self._request(self._prompts.read(prompt, priority, False, True), encoded, params)
        if self.info.labels and params.use_activation:
            return replace(request, activation=self.info.modules.score_activation)
        return request

    def _request(
        self, prompt: CheckedPrompt, encoded: Encoded, params: PoolingParams
    ) -> CheckedPooling:
        is_over = len(prompt.tokens) > self._longest
        advice = "; truncate_prompt_tokens=-1 would cut it to fit" if is_over else ""
        self._model.check_length(len(prompt.tokens), 0, advice)
        rows: Rows = "all" if params.task in ("token_embed", "token_classify") else self.info.rows
        return CheckedPooling(
            **vars(prompt),
            token_types=tuple(encoded.types) if any(encoded.types) else (),
            positions=self._positions(prompt.tokens, rows, encoded.skipped),
            rows=rows,
            width=params.dimensions or self.info.width,
            contrast=self.info.contrast,
            activation=self.info.activation if params.use_activation else None,
        )

    def _positions(self, tokens: list[int], rows: Rows, skipped: int) -> range:
        if rows == "all":
            return range(len(tokens))
        if skipped >= len(tokens):
            raise ValueError("the text has no token after the model's own prompt, so none to pool")
        if rows != "last":
            return range(skipped, skipped + 1 if rows == "first" else len(tokens))
        backwards = reversed(range(len(tokens)))
        last = next((index for index in backwards if tokens[index] != self.info.padding), 0)
        return range(last, last + 1)


def _texts(name: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else checks.items(name, given)
    if not texts:
        raise ValueError(f"{name} must not be an empty list")
    return [checks.text(name, text) for text in texts]
