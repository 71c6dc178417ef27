"""/v1/completions."""

from collections import Counter
from typing import Annotated, Any

from pydantic import Field

from ...outputs import Logprobs
from ...params import SamplingParams
from ...util import checks
from ...worker.messages import Delta
from .bodies import MAX_PROMPTS, MAX_SEQUENCES, Generation, LogprobCount, must_be
from .common import Json, ResponseBuilder, Served, finite

Integers = Annotated[list[int], Field(fail_fast=True)]  # intake checks their range


class CompletionRequest(Generation):
    prompt: Annotated[
        str | Integers | Annotated[list[str | Integers], Field(fail_fast=True)],
        must_be("a string or a list of token ids, or a list of those"),
    ]
    echo: bool | None = None
    logprobs: LogprobCount | None = None


class Completion(ResponseBuilder):
    body_type = CompletionRequest
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, served: Served, body: CompletionRequest) -> None:
        super().__init__(served, body)
        self._offsets: Counter[tuple[int, int]] = Counter()
        default = self.intake.info.defaults.get("max_tokens", SamplingParams.max_tokens)
        max_tokens = body.max_tokens if "max_tokens" in body.model_fields_set else default
        params = self.sampling(max_tokens, logprobs=body.logprobs)
        if body.echo and params.logprobs is not None:
            params.prompt_logprobs = max(params.logprobs, params.prompt_logprobs or 0)

        given: Any = body.prompt
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if several else [given]
        checks.integer("the number of prompts", len(prompts), 1, MAX_PROMPTS)
        checks.integer("the number of prompts times n", len(prompts) * params.n, 1, MAX_SEQUENCES)
        for prompt in prompts:
            text, tokens = None, prompt
            if isinstance(prompt, str):
                text, tokens = (
                    prompt,
                    self.intake.encode(prompt, body.add_special_tokens is not False),
                )
            keys = {"prompt": text, "prompt_token_ids": tokens, "cache_salt": body.cache_salt}
            self.requests.append(self.intake.check(keys, params, body.priority or 0))

    def describe(self, delta: Delta, streaming: bool) -> Json | None:
        text, tokens = delta.text, delta.token_ids
        scores: list[Logprobs | None] = list(delta.logprobs or ())
        if delta.first and self.body.echo:
            request = self.requests[delta.prompt]
            text = (request.text or self.intake.tokenizer.decode(request.tokens)) + text
            tokens, scores = request.tokens + tokens, (delta.prompt_logprobs or []) + scores
        if not text and self.is_silent(delta):
            return None
        scored = delta.logprobs is not None
        return {"text": text, "logprobs": self._logprobs(delta, tokens, scores) if scored else None}

    def _logprobs(self, delta: Delta, tokens: list[int], scores: list[Logprobs | None]) -> Json:
        texts, offsets = [self.intake.tokenizer.token_text(token) for token in tokens], []
        for text in texts:
            offsets.append(self._offsets[delta.prompt, delta.choice])
            self._offsets[delta.prompt, delta.choice] += len(text)
        pairs = zip(tokens, scores, strict=True)
        return {
            "tokens": texts,
            "token_logprobs": [x and finite(x[token].logprob) for token, x in pairs],
            "top_logprobs": [x and _by_text(x) for x in scores],
            "text_offset": offsets,
        }


def _by_text(entries: Logprobs) -> dict[str, float]:
    """Where tokens have the same text, the likeliest keeps the key."""
    top: dict[str, float] = {}
    for entry in sorted(entries.values(), key=lambda x: x.rank):
        top.setdefault(entry.decoded_token, finite(entry.logprob))
    return top
