"""A request's choices: when each one stops, and the text and logprobs that it has so far."""

import uuid
from array import array
from typing import NamedTuple

from ..backends.base import Score
from ..config import EngineConfig
from ..execution.executor import Sampled, SpanResult
from ..execution.sampling.grammar import Grammars
from ..execution.sampling.sampler import Sampler
from ..execution.storage.snapshots import Snapshot
from ..outputs import CompletionOutput, Logprob, Logprobs, RequestOutput, View
from ..scheduling.sequence import ExitRule, Sequence
from .intake import ModelInfo, Order
from .transcript import Transcript


class Leg(NamedTuple):
    """The part of a request that one engine runs. By default, all of it."""

    history: tuple[list[tuple[int, int]], ...] = ()  # each choice's (token, depth) pairs so far
    snapshot: Snapshot | None = None  # of the prompt; whatever it lacks is computed again
    prefill_only: bool = False  # stop at each choice's first token, and leave a snapshot


class Request:
    def __init__(
        self,
        request_id: str,
        order: Order,
        info: ModelInfo,
        config: EngineConfig,
        grammars: Grammars,
        leg: Leg,
    ) -> None:
        self.id, self.order, self.tokenizer = request_id, order, grammars.tokenizer
        self.prefill_only = leg.prefill_only
        self.snapshot = leg.snapshot  # on its way into the engine, or out of it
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
        self.choices = [Choice(self, i, seq, info, grammars) for i, seq in enumerate(sequences)]
        for choice, pairs in zip(self.choices, leg.history or [[]] * params.n, strict=True):
            choice.replay(pairs)
        if self.finished:
            raise ValueError("every choice has ended, so there is nothing to resume")
        # The shortest leads: prompt logprobs are owed only to a choice that has yet to begin.
        unfinished = (choice.seq for choice in self.choices if not choice.done)
        self.leader, *followers = sorted(unfinished, key=lambda seq: len(seq.tokens))
        self.leader.followers = followers
        self.prompt_logprobs: list[Logprobs | None] | None = None
        if params.prompt_logprobs is not None and len(self.leader.tokens) == length:
            self.leader.unscored, self.prompt_logprobs = 0, [None]

    @property
    def finished(self) -> bool:
        return all(choice.done for choice in self.choices)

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
        self.sampler = Sampler(order.params, order.seed, index, order.stop_ids, info.vocab, grammar)
        self._transcript = Transcript(order, info, request.tokenizer)
        self._pieces: list[str] = []
        self._logprobs: list[Logprobs] = []
        self._cumulative = 0.0

    @property
    def done(self) -> bool:
        """Whether this engine has no more to do for it."""
        return bool(self._transcript.finish_reason or (self.request.prefill_only and self._pieces))

    def replay(self, pairs: list[tuple[int, int]]) -> None:
        """Adopt tokens that another engine made. Their logprobs are not made again."""
        for token, depth in pairs:
            self._pieces.append(self._transcript.add(token))
            self._logprobs.append({})
            self.seq.append(token, depth)

    def take(self, result: SpanResult) -> list[tuple[int, int]]:
        """Judge a span's tokens one by one. Returns those kept, each with its depth."""
        request, transcript = self.request, self._transcript
        if (scored := request.prompt_logprobs) is not None:
            for score in result.prompt_scores:
                scored.append(request.logprobs(request.order.tokens[len(scored)], score))
        kept: list[tuple[int, int]] = []
        for sampled in result.sampled:
            self._add(sampled)
            if transcript.finish_reason and (
                error := self.sampler.grammar_error(self.seq, [x for x, _ in kept])
            ):
                transcript.finish_reason = "error"
                transcript.stop_reason = f"the grammar failed: {error}"
            kept.append((sampled.token, sampled.depth))
            if self.done:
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
            self._transcript.finish_reason,
            self._transcript.stop_reason,
            View(self.seq.depths, start - 1, start - 1 + count),
        )

    def _add(self, sampled: Sampled) -> None:
        if sampled.score:
            self._logprobs.append(self.request.logprobs(sampled.token, sampled.score))
            self._cumulative += sampled.score.logprob
        self._pieces.append(self._transcript.add(sampled.token))
