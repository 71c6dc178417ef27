"""One choice of a request: when it stops, and the text and logprobs that it has so far."""

import time
from typing import TYPE_CHECKING

from ..backends.draws import NO_CHOICE, NOT_FINITE
from ..chat.thinking_budget import BudgetCursor
from ..execution.reading import Sampled, SpanResult
from ..execution.sampler import Sampler
from ..grammars.compiler import CompiledGrammar
from ..grammars.cursor import GrammarCursor, GrammarState
from ..intake.checked import ModelInfo
from ..outputs import (
    CompletionOutput,
    Logprobs,
    SamplingMask,
    Segment,
    View,
)
from ..scheduling.sequence import Sequence
from ..util.errors import EngineError, RequestError, too_long_for_memory
from .choices import Taken
from .stops import GrammarStops
from .transcript import Generated, Transcript

if TYPE_CHECKING:
    from .request import Request


class GeneratingChoice:
    """A sequence with its sampler, its grammar and its text."""

    def __init__(
        self,
        request: "Request",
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
