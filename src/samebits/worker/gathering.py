"""Gathers one prompt's deltas into the outputs that an engine in this process would give."""

from dataclasses import dataclass, field

from ..intake.checked import CheckedRequest
from ..outputs import CompletionOutput, Logprobs, RequestOutput, SamplingMask, View
from .messages import Delta


@dataclass
class _Choice:
    latest: Delta | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    exit_loops: list[int] = field(default_factory=list)
    masks: list[list[int]] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    text: str = ""
    start: int = 0  # the first token that the next output shows


class Gathering:
    def __init__(self, request_id: str, request: CheckedRequest, is_delta: bool) -> None:
        self._id, self._request, self._is_delta = request_id, request, is_delta
        self._choices = [_Choice() for _ in range(request.choices)]
        self._unfinished, self._cached = request.choices, 0
        self._fingerprint: str | None = None
        self._prompt_logprobs: list[Logprobs | None] | None = None
        self._has_reported = False

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def add(self, delta: Delta) -> None:
        choice = self._choices[delta.choice]
        choice.latest = delta
        choice.token_ids += delta.token_ids
        choice.logprobs += delta.logprobs or ()
        choice.exit_loops += delta.exit_loops
        choice.masks += delta.sampling_mask or ()
        choice.text += delta.text
        for logprob in delta.token_logprobs:
            choice.cumulative_logprob += logprob
        self._unfinished -= bool(delta.finish_reason)
        self._fingerprint, self._cached = delta.fingerprint, delta.cached_tokens
        self._prompt_logprobs = self._prompt_logprobs or delta.prompt_logprobs

    def output(self) -> RequestOutput:
        request = self._request
        scores = None if self._is_delta and self._has_reported else self._prompt_logprobs
        self._has_reported = True
        return RequestOutput(
            request_id=self._id,
            prompt=request.text,
            prompt_token_ids=View(request.tokens),
            prompt_logprobs=scores,
            outputs=[self._completion(*pair) for pair in enumerate(self._choices)],
            finished=self.finished,
            lora_request=request.lora_request,
            num_cached_tokens=self._cached,
            seed=request.seed,
            noise_key=request.noise_key,
            fingerprint=self._fingerprint,
        )

    def _completion(self, index: int, choice: _Choice) -> CompletionOutput:
        is_scored, latest = self._request.params.logprobs is not None, choice.latest
        text, start = choice.text, choice.start
        if self._is_delta:
            choice.text, choice.start = "", len(choice.token_ids)
        return CompletionOutput(
            index=index,
            text=text,
            token_ids=View(choice.token_ids, start),
            cumulative_logprob=choice.cumulative_logprob if is_scored else None,
            logprobs=View(choice.logprobs, start) if is_scored else None,
            finish_reason=latest.finish_reason if latest else None,
            stop_reason=latest.stop_reason if latest else None,
            exit_loops=View(choice.exit_loops, start),
            sampling_mask=SamplingMask(View(choice.masks, start)) if choice.masks else None,
            lora_request=self._request.lora_request,
            segments=latest.segments if latest else [],
        )
