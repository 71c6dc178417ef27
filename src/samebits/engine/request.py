"""A request's choices: when each one stops, and the text and logprobs that it has so far."""

from array import array
from dataclasses import dataclass

from ..backends.draws import Score
from ..config import EngineConfig
from ..execution.executor import Sampled, SpanResult
from ..execution.sampling.grammar import Grammars
from ..execution.sampling.sampler import Sampler
from ..execution.storage.snapshots import Snapshot
from ..outputs import CompletionOutput, Logprob, Logprobs, RequestOutput, View
from ..scheduling.cache.keys import key_root, private_root
from ..scheduling.sequence import ExitRule, Sequence
from .intake import CheckedRequest, ModelInfo
from .transcript import Transcript


@dataclass(frozen=True, kw_only=True)
class ResumeState:
    """Where an engine takes a request up, and where it leaves off. By default it runs it all."""

    history: tuple[list[tuple[int, int]], ...] = ()  # each choice's (token, depth) pairs so far
    snapshot: Snapshot | None = None  # of the prompt; whatever it lacks is computed again
    prefill_only: bool = False  # stop at each choice's first token, and leave a snapshot


class Request:
    def __init__(
        self,
        request_id: str,
        checked: CheckedRequest,
        info: ModelInfo,
        config: EngineConfig,
        grammars: Grammars,
        resume: ResumeState,
    ) -> None:
        self.id, self.checked, self.tokenizer = request_id, checked, grammars.tokenizer
        self.prefill_only = resume.prefill_only
        self.snapshot = resume.snapshot  # on its way into the engine, or out of it
        if checked.constraint and checked.params.allowed_token_ids:
            raise ValueError("allowed_token_ids cannot be combined with a structured output")
        params, length = checked.params, len(checked.tokens)
        root, cacheable = key_root(checked.cache_salt), info.max_model_len
        if not config.enable_prefix_caching:
            # Choices still share their prompt, under keys that no other request can make.
            root, cacheable = private_root(), length if params.n > 1 else 0
        rule = ExitRule(params.min_loops, params.max_loops or info.num_loops, params.exit_threshold)
        sequences = [
            Sequence(
                request_id=request_id,
                tokens=array("i", checked.tokens),
                depths=array("i", [info.num_loops]) * length,
                max_len=min(length + (params.max_tokens or info.max_model_len), info.max_model_len),
                rule=rule,
                priority=checked.priority if config.scheduling_policy == "priority" else 0,
                key_root=root,
                cacheable=cacheable,
            )
            for _ in range(params.n)
        ]
        self.choices = [Choice(self, i, seq, info, grammars) for i, seq in enumerate(sequences)]
        for choice, pairs in zip(self.choices, resume.history or [[]] * params.n, strict=True):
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
            request_id=self.id,
            prompt=self.checked.text,
            prompt_token_ids=View(self.checked.tokens),
            prompt_logprobs=None if self.prompt_logprobs is None else View(self.prompt_logprobs),
            num_cached_tokens=self.leader.cached or 0,
            seed=self.checked.seed,
            finished=self.finished,
            outputs=[choice.output() for choice in self.choices],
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
        checked = request.checked
        self.request, self.index, self.seq = request, index, seq
        grammar = grammars.start(checked.constraint, checked.tokens) if checked.constraint else None
        self.sampler = Sampler(
            checked.params, checked.seed, index, checked.stop_ids, info.vocab, grammar
        )
        self._transcript = Transcript(checked, info, request.tokenizer)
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
        """Add a span's tokens one by one. Returns those kept, each with its depth."""
        request, transcript = self.request, self._transcript
        if (scored := request.prompt_logprobs) is not None:
            for score in result.prompt_scores:
                scored.append(request.logprobs(request.checked.tokens[len(scored)], score))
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
        scored = self.request.checked.params.logprobs is not None
        return CompletionOutput(
            index=self.index,
            _pieces=View(self._pieces),
            token_ids=View(self.seq.tokens, start),
            logprobs=View(self._logprobs) if scored else None,
            cumulative_logprob=self._cumulative if scored else None,
            finish_reason=self._transcript.finish_reason,
            stop_reason=self._transcript.stop_reason,
            exit_loops=View(self.seq.depths, start - 1, start - 1 + count),
        )

    def text_after(self, count: int) -> str:
        """What the tokens after the first `count` have released."""
        return "".join(self._pieces[count:])

    def _add(self, sampled: Sampled) -> None:
        if sampled.score:
            self._logprobs.append(self.request.logprobs(sampled.token, sampled.score))
            self._cumulative += sampled.score.logprob
        self._pieces.append(self._transcript.add(sampled.token))
