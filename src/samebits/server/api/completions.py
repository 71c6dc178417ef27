"""/v1/completions."""

from ...outputs import Logprobs, finite
from ...params import SamplingParams
from ...text.offsets import Offsets, offsets_in
from ...util import checks
from ...worker.messages import Delta
from ..limits import MAX_PROMPTS, MAX_SEQUENCES
from .bodies import LogprobCount, Prompts, each_prompt
from .common import ResponseBuilder
from .encoding import Json
from .generation import Generation
from .served import Served


class CompletionRequest(Generation):
    prompt: Prompts
    echo: bool | None = None
    logprobs: LogprobCount | None = None


class Completion(ResponseBuilder):
    body_type = CompletionRequest
    id_prefix, kinds = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, served: Served, body: CompletionRequest) -> None:
        super().__init__(served, body)
        self._offsets: dict[tuple[int, int], Offsets] = {}  # by prompt and choice
        self._adds_special_tokens = body.add_special_tokens is not False
        default = self.intake.info.defaults.get("max_tokens", SamplingParams.max_tokens)
        max_tokens = body.max_tokens if "max_tokens" in body.model_fields_set else default
        scored = body.prompt_logprobs
        if body.echo and body.logprobs is not None:
            scored = -1 if -1 in (body.logprobs, scored) else max(body.logprobs, scored or 0)
        checked = self.sampling(max_tokens, logprobs=body.logprobs, prompt_logprobs=scored)

        prompts = each_prompt(body.prompt, body.cache_salt, "prompts", MAX_PROMPTS)
        sequences = len(prompts) * checked.params.n
        checks.integer("the number of prompts times n", sequences, 1, MAX_SEQUENCES)
        for prompt in prompts:
            self.add(
                self.intake.check(prompt, checked, body.priority or 0, self._adds_special_tokens)
            )

    def describe(self, delta: Delta, streaming: bool) -> Json | None:
        request, echoed = self.requests[delta.prompt], ""
        if delta.first and self.body.echo:
            echoed = request.text or self.intake.tokenizer.decode(request.tokens)
        if not echoed and not delta.text and self.is_silent(delta):
            return None
        logprobs = None if delta.logprobs is None else self._logprobs(delta, len(echoed))
        return {"text": echoed + delta.text, "logprobs": logprobs}

    def _logprobs(self, delta: Delta, echoed: int) -> Json:
        request, tokenizer = self.requests[delta.prompt], self.intake.tokenizer
        if delta.first:
            skip_special = request.params.skip_special_tokens
            following = Offsets(tokenizer, request.tokens, skip_special, start=echoed)
            self._offsets[delta.prompt, delta.choice] = following
        tokens = delta.token_ids
        offsets = self._offsets[delta.prompt, delta.choice].of(tokens)
        scores: list[Logprobs | None] = list(delta.logprobs or ())
        if delta.first and self.body.echo:
            tokens, scores = request.tokens + tokens, (delta.prompt_logprobs or []) + scores
            if request.text:
                offsets = offsets_in(tokenizer, request.text, self._adds_special_tokens) + offsets
            else:
                offsets = Offsets(tokenizer, [], skip_special=False).of(request.tokens) + offsets
        pairs = zip(tokens, scores, strict=True)
        return {
            "tokens": list(map(self.spell, tokens)),
            "token_logprobs": [x and finite(x[token].logprob) for token, x in pairs],
            "top_logprobs": [x and self._by_text(x) for x in scores],
            "text_offset": offsets,
        }

    def _by_text(self, entries: Logprobs) -> dict[str, float]:
        """Top logprobs keyed by token text.

        If several tokens have one text, the likeliest is kept.
        """
        top: dict[str, float] = {}
        for token, entry in sorted(entries.items(), key=lambda x: x[1].rank):
            top.setdefault(self.spell(token), finite(entry.logprob))
        return top
