"""A request's choices: when each one stops, and the text and logprobs that it has so far."""

import time
from array import array
from collections import abc
from dataclasses import dataclass

from ..backends.draws import NO_CHOICE, NOT_FINITE, Score
from ..backends.ops import Adapter
from ..chat.thinking_budget import BudgetCursor
from ..config import EngineConfig
from ..execution.reading import Sampled, SpanResult
from ..execution.sampler import Sampler
from ..grammars.compiler import CompiledGrammar
from ..grammars.cursor import GrammarCursor, GrammarState
from ..intake.checked import CheckedRequest, ModelInfo
from ..outputs import (
    CompletionOutput,
    Logprob,
    Logprobs,
    RequestOutput,
    SamplingMask,
    Segment,
    View,
)
from ..params import RequestOutputKind
from ..scheduling.cache.keys import key_root, private_root
from ..scheduling.sequence import ExitRule, Sequence
from ..storage.snapshots import Snapshot
from ..text.tokenizer import Tokenizer
from ..util.errors import EngineError, RequestError, too_long_for_memory
from .choices import Taken
from .stops import GrammarStops
from .transcript import Generated, Transcript


@dataclass(frozen=True, kw_only=True)
class ResumeState:
    """The point where an engine takes over a request, and where it hands the request on.

    By default one engine runs the whole request.
    """

    history: tuple[list[tuple[int, int]], ...] = ()  # each choice's (token, depth) pairs so far
    snapshot: Snapshot | None = None  # the prompt's cache; any missing part is recomputed
    prefill_only: bool = False  # stop at each choice's first token, and leave a snapshot
    first_choice: int = 0  # the index whose noise the first choice gets


class Request:
    def __init__(
        self,
        request_id: str,
        checked: CheckedRequest,
        info: ModelInfo,
        config: EngineConfig,
        tokenizer: Tokenizer,
        grammar: CompiledGrammar | None,
        resume: ResumeState,
        adapter: Adapter | None,
    ) -> None:
        self.id, self.checked, self.tokenizer = request_id, checked, tokenizer
        self.fingerprint: str | None = None  # of the request's latest step
        self.arrived = time.monotonic()
        self.first_token_at: float | None = None
        self.prefill_only, self._has_reported = resume.prefill_only, False
        self.first_choice = resume.first_choice
        self.snapshot = resume.snapshot  # a cache that is entering or leaving the engine
        params, length = checked.params, len(checked.tokens)
        root, cacheable = key_root(checked.cache_salt, checked.adapter), info.max_model_len
        if not config.enable_prefix_caching:
            # Choices still share their prompt, under keys that no other request can make.
            root, cacheable = private_root(), length if params.n > 1 else 0
        rule = ExitRule(params.min_loops, params.max_loops or info.num_loops, params.exit_threshold)
        prompt = array("i", checked.tokens)
        longest_output = 1 if checked.scores_only else params.max_tokens or info.capacity
        sequences = [
            Sequence(
                request_id=request_id,
                tokens=prompt[:],
                depths=array("i", [info.num_loops]) * length,
                max_len=min(length + longest_output, info.capacity),
                rule=rule,
                priority=checked.priority if config.scheduling_policy == "priority" else 0,
                key_root=root,
                cacheable=cacheable,
                adapter=adapter,
                tiles=checked.tiles,
                has_two_way_prompt=info.traits.has_two_way_prompt,
            )
            for _ in range(params.n)
        ]
        sequences[0].hash_prompt(config.block_size)
        self.choices = [
            GeneratingChoice(self, i, seq, info, grammar) for i, seq in enumerate(sequences)
        ]
        for choice, pairs in zip(self.choices, resume.history or [[]] * params.n, strict=True):
            choice.replay(pairs)
        if self.finished:
            raise ValueError("every choice has ended, so there is nothing to resume")
        # The shortest choice leads, since only a choice that has not begun needs prompt logprobs.
        unfinished = (choice.seq for choice in self.choices if not choice.done)
        self.leader, *followers = sorted(unfinished, key=lambda seq: len(seq.tokens))
        self.leader.followers = followers
        self.prompt_logprobs: list[Logprobs | None] | None = None
        if params.prompt_logprobs is not None and len(self.leader.tokens) == length:
            self.leader.first_wanted, self.prompt_logprobs = 0, [None]
            self.leader.scored_top = params.prompt_logprobs
            self.snapshot = None  # a snapshot holds no prompt logprobs

    @property
    def finished(self) -> bool:
        return all(choice.done for choice in self.choices)

    @property
    def has_output(self) -> bool:
        """Whether a step that adds a token to this request returns its output."""
        return self.finished or self.checked.params.output_kind != RequestOutputKind.FINAL_ONLY

    def take_snapshot(self) -> Snapshot | None:
        snapshot, self.snapshot = self.snapshot, None
        return snapshot

    def output(self) -> RequestOutput:
        is_delta = self.checked.params.output_kind == RequestOutputKind.DELTA
        scores = None if is_delta and self._has_reported else self.prompt_logprobs
        self._has_reported = True
        return RequestOutput(
            request_id=self.id,
            prompt=self.checked.text,
            prompt_token_ids=View(self.checked.tokens),
            prompt_logprobs=None if scores is None else View(scores),
            num_cached_tokens=self.leader.cached or 0,
            seed=self.checked.seed,
            noise_key=self.checked.noise_key,
            lora_request=self.checked.lora_request,
            finished=self.finished,
            outputs=[choice.output(is_delta) for choice in self.choices],
            fingerprint=self.fingerprint,
        )

    def logprobs(self, token: int, score: Score, listed: abc.Sequence[Score] = ()) -> Logprobs:
        text = self.tokenizer.token_text
        entries = {token: Logprob(score.logprob, score.rank, text(token))}
        for rank, (other, logprob) in enumerate(
            zip(score.top_tokens, score.top_logprobs, strict=True), 1
        ):
            entries[other] = Logprob(logprob, rank, text(other))
        for other, found in zip(self.checked.params.logprob_token_ids or (), listed, strict=False):
            entries[other] = Logprob(found.logprob, found.rank, text(other))
        return entries


class GeneratingChoice:
    def __init__(
        self,
        request: Request,
        index: int,
        seq: Sequence,
        info: ModelInfo,
        grammar: CompiledGrammar | None,
    ) -> None:
        checked = request.checked
        self.request, self.index, self.seq = request, index, seq
        self.cursor = None
        if grammar and checked.constraint:
            self.cursor = GrammarCursor(
                grammar, seq, checked.opening_phase, checked.constraint.format
            )
        prediction, stream = checked.prediction_for(index), request.first_choice + index
        budget = None
        if checked.thinking:
            budget = BudgetCursor(checked.thinking, request.tokenizer, seq.prompt_len)
        self.sampler = Sampler(
            checked.params,
            checked.rules,
            checked.noise_key,
            stream,
            self.cursor,
            prediction,
            budget,
        )
        if checked.source and self.sampler.top_logprobs is None:
            self.sampler.top_logprobs = 0
        self.error: RequestError | EngineError | None = None
        self._transcript = Transcript(checked, info, request.tokenizer)
        self._stops, self._capacity = GrammarStops(checked, request.tokenizer), info.capacity
        self._pieces: list[str] = []  # the text that each token released
        self._last_piece = ""  # the text that an abort released
        self._segment_starts: list[tuple[str, int]] = []  # each segment's fingerprint and start
        self._text, self._reported = "", 0  # the latest output's text and token count
        self._logprobs: list[Logprobs] = []
        self.token_logprobs: list[float] = []
        self._candidates: list[list[int]] = []
        self._cumulative = 0.0
        self._untranscribed: list[Sampled] = []
        # Without these, only a stop token or the length ends the choice, so its text can wait.
        self._text_can_wait = not (self.cursor or checked.params.stop or request.prefill_only)

    @property
    def done(self) -> bool:
        """Whether this engine has finished its part of the choice."""
        return bool(self._transcript.finish_reason or (self.request.prefill_only and self._pieces))

    @property
    def token_count(self) -> int:
        """How many output tokens are committed.

        A failed step may leave text and logprobs past these.
        """
        return len(self.seq.tokens) - self.seq.prompt_len

    @property
    def segments(self) -> list[Segment]:
        stops = [*(start for _, start in self._segment_starts[1:]), self.token_count]
        return [Segment(*x, stop) for x, stop in zip(self._segment_starts, stops, strict=False)]

    def replay(self, pairs: list[tuple[int, int]]) -> None:
        """Adopt tokens that another engine made. Their logprobs are not made again."""
        for token, depth in pairs:
            self._add_text(token, self._state([]))
            self._logprobs.append({})
            self.token_logprobs.append(0.0)
            self._candidates.append([])
            self.seq.append(token, depth)
        if self.cursor and not self.done:
            self.cursor.catch_up()  # done here, so that no step waits for the grammar

    def take(self, result: SpanResult) -> Taken:
        request, seq, kept = self.request, self.seq, self._keep(result)
        if kept and not request.first_token_at:
            request.first_token_at = time.monotonic()
        starts, fingerprint = self._segment_starts, str(request.fingerprint)
        if kept and (not starts or starts[-1][0] != fingerprint):
            starts.append((fingerprint, self.token_count if starts else 0))
        goes_on = bool(kept) and seq.max_len > len(seq.tokens) + len(kept)
        hands_over = request.prefill_only and seq is request.leader and goes_on
        return Taken(kept, bool(result.sampled) and request.has_output, hands_over)

    def _keep(self, result: SpanResult) -> list[tuple[int, int]]:
        """Add a span's tokens one by one. Returns the kept tokens, each with its depth."""
        request = self.request
        if (scored := request.prompt_logprobs) is not None:
            for score in result.prompt_scores:
                scored.append(request.logprobs(request.checked.tokens[len(scored)], score))
        kept: list[tuple[int, int]] = []
        if result.sampled and request.checked.scores_only:
            self._transcript.finish_reason = "length"
            return kept
        for sampled in result.sampled:
            if self._surely_goes_on(sampled.token, len(kept)):
                self._untranscribed.append(sampled)
                kept.append((sampled.token, sampled.depth))
                continue
            self.transcribe()
            state = self._state(result.drafts[: len(kept)])
            if error := _obstacle(state, sampled.token):
                self.fail(error)
                break
            self._add(sampled, state)
            kept.append((sampled.token, sampled.depth))
            is_full = len(self.seq.tokens) + len(kept) >= self._capacity
            if is_full and not self._transcript.finish_reason:
                self.fail(too_long_for_memory(self._capacity, "the output goes on past that"))
            if self.done:
                break
        return kept

    def transcribe(self) -> None:
        for sampled in self._untranscribed:
            self._add(sampled, None)
        self._untranscribed.clear()

    def fail(self, error: RequestError | EngineError) -> None:
        self.transcribe()
        self.error = error
        self._transcript.finish_reason, self._transcript.stop_reason = "error", str(error)

    def abort(self) -> None:
        self.transcribe()
        self._last_piece = self._transcript.abort()
        if (scored := self.request.prompt_logprobs) is not None:
            scored += [None] * (self.seq.prompt_len - len(scored))

    def restart(self) -> None:
        if self.seq.first_wanted:
            self.seq.first_wanted, self.request.prompt_logprobs = 0, [None]

    def output(self, is_delta: bool) -> CompletionOutput:
        self.transcribe()
        start, count, checked = self.seq.prompt_len, self.token_count, self.request.checked
        first = self._reported if is_delta else 0
        new_text = self.text_after(self._reported)
        self._text, self._reported = new_text if is_delta else self._text + new_text, count
        scored = checked.params.logprobs is not None
        is_masked = bool(self._candidates and self._candidates[-1])
        return CompletionOutput(
            index=self.index,
            text=self._text,
            token_ids=View(self.seq.tokens, start + first),
            logprobs=View(self._logprobs, first, count) if scored else None,
            cumulative_logprob=self._cumulative if scored else None,
            finish_reason=self._transcript.finish_reason,
            stop_reason=self._transcript.stop_reason,
            exit_loops=View(self.seq.depths, start - 1 + first, start - 1 + count),
            sampling_mask=SamplingMask(View(self._candidates, first, count)) if is_masked else None,
            lora_request=checked.lora_request,
            segments=self.segments,
        )

    def generated(self) -> Generated:
        self.transcribe()
        start, count, transcript = self.seq.prompt_len, self.token_count, self._transcript
        return Generated(
            token_ids=self.seq.tokens[start:].tolist(),
            token_logprobs=self.token_logprobs[:count],
            logprobs=None
            if self.request.checked.params.logprobs is None
            else self._logprobs[:count],
            exit_loops=self.seq.depths[start - 1 : start - 1 + count].tolist(),
            text=self.text_after(0),
            segments=self.segments,
            finish_reason=transcript.finish_reason,
            stop_reason=transcript.stop_reason,
        )

    def text_after(self, count: int) -> str:
        """The text released by the tokens after the first `count`."""
        return "".join(self._pieces[count : self.token_count]) + self._last_piece

    def _state(self, drafts: list[int]) -> GrammarState | None:
        return self.cursor.state(drafts) if self.cursor else None

    def _surely_goes_on(self, token: int, kept: int) -> bool:
        """Whether the choice goes on after this token, whatever its text is."""
        return (
            self._text_can_wait
            and token >= 0
            and token not in self.request.checked.stop_ids
            and len(self.seq.tokens) + kept + 1 < self.seq.max_len
        )

    def _add_text(self, token: int, state: GrammarState | None) -> None:
        """Add a token's text. Under a grammar, a stop waits until the text would be complete."""
        transcript, stops = self._transcript, self._stops
        if not state:
            self._pieces.append(transcript.add(token, may_stop=True))
            return
        if transcript.shows(token):
            stops.follow(state, token)
        self._pieces.append(transcript.add(token, stops.may_stop_at(state, token), stops.may_cut))
        if transcript.finish_reason:
            stops.clear()

    def _add(self, sampled: Sampled, state: GrammarState | None) -> None:
        if sampled.candidates:
            self._candidates.append(sampled.candidates)
        if sampled.score:
            self.token_logprobs.append(sampled.score.logprob)
            self._cumulative += sampled.score.logprob
            if self.request.checked.params.logprobs is not None:
                self._logprobs.append(
                    self.request.logprobs(sampled.token, sampled.score, sampled.listed)
                )
        self._add_text(sampled.token, state)


def _obstacle(state: GrammarState | None, token: int) -> RequestError | EngineError | None:
    """The error that keeps a choice from taking its sampled token, or None."""
    if token == NOT_FINITE:
        return EngineError(
            "the model's logits are not finite: a weight is NaN, or an activation overflowed"
        )
    if state and state.failure:
        return state.failure
    if token == NO_CHOICE:
        return RequestError("every token is forbidden here, by bad_words or other constraints")
    return None
