"""A request's choices: when each one stops, and the text and logprobs that it has so far."""

import uuid
from array import array

from .backends.base import Score
from .config import EngineConfig
from .execution.executor import Sampled, SpanResult
from .execution.sampler import Sampler
from .intake import ModelInfo, Order
from .outputs import CompletionOutput, Logprob, Logprobs, RequestOutput, View
from .scheduling.sequence import ExitRule, Sequence
from .text.grammar import Grammars
from .text.stream import TextStream


class Request:
    def __init__(
        self,
        request_id: str,
        order: Order,
        info: ModelInfo,
        config: EngineConfig,
        grammars: Grammars,
    ) -> None:
        self.id, self.order, self.tokenizer = request_id, order, grammars.tokenizer
        if order.grammar and order.params.allowed_token_ids:
            raise ValueError("allowed_token_ids cannot be combined with a structured output")
        params, length = order.params, len(order.tokens)
        salt = b"" if order.cache_salt is None else b"user:" + order.cache_salt.encode()
        cacheable = info.max_model_len
        if not config.enable_prefix_caching:
            # Choices still share their prompt, under keys that no other request can make.
            salt, cacheable = (b"own:" + uuid.uuid4().bytes, length) if params.n > 1 else (b"", 0)
        sequences = [
            Sequence(
                request_id,
                array("i", order.tokens),
                array("i", [info.num_loops]) * length,
                min(length + (params.max_tokens or info.max_model_len), info.max_model_len),
                ExitRule(
                    params.min_loops, params.max_loops or info.num_loops, params.exit_threshold
                ),
                order.priority if config.scheduling_policy == "priority" else 0,
                salt,
                cacheable,
            )
            for _ in range(params.n)
        ]
        self.leader, self.leader.followers = sequences[0], sequences[1:]
        self.prompt_logprobs: list[Logprobs | None] | None = None
        if params.prompt_logprobs is not None:
            self.leader.unscored, self.prompt_logprobs = 0, [None]
        self.choices = [Choice(self, i, seq, info, grammars) for i, seq in enumerate(sequences)]

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def output(self) -> RequestOutput:
        return RequestOutput(
            self.id,
            self.order.text,
            View(self.order.tokens),
            None if self.prompt_logprobs is None else View(self.prompt_logprobs),
            self.leader.cached or 0,
            self.order.seed,
            self.finished,
            [choice.output() for choice in self.choices],
        )

    def logprobs(self, token: int, score: Score) -> Logprobs:
        text = self.tokenizer.token_text
        entries = {token: Logprob(score.logprob, score.rank, text(token))}
        for rank, (other, logprob) in enumerate(
            zip(score.top_tokens, score.top_logprobs, strict=True), 1
        ):
            entries[other] = Logprob(logprob, rank, text(other))
        return entries


class Choice:
    def __init__(
        self, request: Request, index: int, seq: Sequence, info: ModelInfo, grammars: Grammars
    ) -> None:
        order = request.order
        self.request, self.index, self.seq = request, index, seq
        grammar = grammars.start(order.grammar, order.tokens) if order.grammar else None
        # A finished grammar allows only an end token, which then stops even under ignore_eos.
        self._stop_ids = order.stop_ids | info.eos_ids if grammar else order.stop_ids
        self.sampler = Sampler(order.params, order.seed, index, order.stop_ids, info.vocab, grammar)
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._stream = TextStream(request.tokenizer, order.tokens, order.params, order.kept_tokens)
        self._pieces: list[str] = []
        self._logprobs: list[Logprobs] = []
        self._cumulative = 0.0

    def take(self, result: SpanResult) -> list[tuple[int, int]]:
        """Judge a span's tokens one by one. Returns those kept, each with its depth."""
        request = self.request
        if (scored := request.prompt_logprobs) is not None:
            for score in result.prompt_scores:
                scored.append(request.logprobs(request.order.tokens[len(scored)], score))
        kept: list[tuple[int, int]] = []
        for sampled in result.sampled:
            self._add(sampled)
            if self.finish_reason and (
                error := self.sampler.grammar_error(self.seq, [x for x, _ in kept])
            ):
                self.finish_reason, self._stop_reason = "error", f"the grammar failed: {error}"
            kept.append((sampled.token, sampled.depth))
            if self.finish_reason:
                break
        return kept

    def output(self) -> CompletionOutput:
        start, count = self.seq.prompt_len, len(self._pieces)
        scored = self.request.order.params.logprobs is not None
        return CompletionOutput(
            self.index,
            View(self._pieces),
            View(self.seq.tokens, start),
            View(self._logprobs) if scored else None,
            self._cumulative if scored else None,
            self.finish_reason,
            self._stop_reason,
            View(self.seq.depths, start - 1, start - 1 + count),
        )

    def _add(self, sampled: Sampled) -> None:
        order, token, count = self.request.order, sampled.token, len(self._pieces) + 1
        params, text = order.params, ""
        if sampled.score:
            self._logprobs.append(self.request.logprobs(token, sampled.score))
            self._cumulative += sampled.score.logprob
        ends = token in self._stop_ids
        if not ends or params.include_stop_str_in_output:
            text = self._stream.push(token, may_stop=count > params.min_tokens)
        if self._stream.stopped_by:
            self.finish_reason, self._stop_reason = "stop", self._stream.stopped_by
        elif ends:
            self.finish_reason = "stop"
            self._stop_reason = token if token in (params.stop_token_ids or ()) else None
        elif self.seq.prompt_len + count >= self.seq.max_len:
            self.finish_reason = "length"
        self._pieces.append(text + self._stream.flush() if self.finish_reason else text)
