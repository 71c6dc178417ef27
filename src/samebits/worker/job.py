"""A job inside the engine's process: its requests that have yet to enter, and the output already
sent.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ..engine.open_requests import AnyOutput, AnyRequest
from ..engine.request import Request
from ..outputs import PoolingRequestOutput, RequestOutput
from .messages import Delta, PromptScores

MAX_WAITING = 32  # the most of one job's prompts in the engine's queue, ahead of later jobs


def request_id(job: str, prompt: int) -> str:
    return f"{job}/{prompt}"


def job_and_prompt(request_id: str) -> tuple[str, int]:
    job, _, prompt = request_id.rpartition("/")
    return job, int(prompt)


@dataclass
class _Sent:
    request: AnyRequest
    tokens: dict[int, int]  # tokens sent so far, for each unfinished choice
    scored: object = None  # the list of prompt logprobs, which an update replaces
    prompt_scores: int = 0  # how many of that list's entries are sent
    started: bool = False


class Job:
    """One API call's requests.

    They enter the engine a few at a time, so that other jobs find room.
    """

    def __init__(self, name: str, requests: list[AnyRequest], max_seqs: int) -> None:
        self.name, self._share = name, max_seqs - max_seqs // 4
        self._backlog = deque(enumerate(requests))
        self._entered: dict[int, _Sent] = {}  # keyed by the prompt's index

    @property
    def held_back(self) -> int:
        """How many of the job's sequences have yet to enter the engine."""
        return len(self._backlog) * len(self._backlog[0][1].choices) if self._backlog else 0

    @property
    def request_ids(self) -> list[str]:
        return [sent.request.id for sent in self._entered.values()]

    def take_next(self, takes_all: bool = False) -> list[AnyRequest]:
        """The requests that may enter the engine now."""
        sequences = sum(len(sent.tokens) for sent in self._entered.values())
        waiting = sum(not sent.started for sent in self._entered.values())
        taken: list[AnyRequest] = []
        while self._backlog:
            prompt, request = self._backlog[0]
            is_full = sequences and sequences + len(request.choices) > self._share
            if (is_full or waiting + len(taken) >= MAX_WAITING) and not takes_all:
                break
            self._backlog.popleft()
            tokens = {x.index: x.token_count for x in request.choices if not x.done}
            self._entered[prompt] = _Sent(request, tokens)
            sequences += len(tokens)
            taken.append(request)
        return taken

    def start(self, prompt: int) -> bool:
        """Note that a prompt has been scheduled. Returns whether this is its first step."""
        sent = self._entered[prompt]
        first, sent.started = not sent.started, True
        return first

    def prompt_scores(self) -> Iterator[PromptScores]:
        """The prompt logprobs that are new since the last call.

        A long prompt's would take seconds to send at once.
        """
        for prompt, sent in self._entered.items():
            scored = sent.request.prompt_logprobs
            start = sent.prompt_scores if scored is sent.scored else 0
            if scored and scored[start:]:
                sent.scored, sent.prompt_scores = scored, len(scored)
                yield PromptScores(self.name, prompt, start, scored[start:])

    def deltas(self, prompt: int, output: AnyOutput) -> Iterator[Delta]:
        sent = self._entered.pop(prompt) if output.finished else self._entered[prompt]
        if isinstance(output, RequestOutput):
            return self._generated(prompt, sent, output)
        return iter([self._pooled(prompt, sent, output)])

    def _pooled(self, prompt: int, sent: _Sent, output: PoolingRequestOutput) -> Delta:
        return Delta(
            job=self.name,
            prompt=prompt,
            choice=0,
            first=True,
            token_ids=[],
            text="",
            exit_loops=[],
            finish_reason="error" if output.error else "stop",
            error=sent.request.choices[0].error,
            cached_tokens=output.num_cached_tokens,
            fingerprint=output.fingerprint,
            pooled=output.outputs.data,
        )

    def _generated(self, prompt: int, sent: _Sent, output: RequestOutput) -> Iterator[Delta]:
        request = sent.request
        assert isinstance(request, Request)
        for index, old in list(sent.tokens.items()):
            choice, made = request.choices[index], output.outputs[index]
            sent.tokens[index] = len(made.token_ids)
            if choice.done:
                del sent.tokens[index]
            elif old == len(made.token_ids):
                continue
            yield Delta(
                job=self.name,
                prompt=prompt,
                choice=index,
                first=old == 0,
                token_ids=list(made.token_ids[old:]),
                text=choice.text_after(old),
                exit_loops=list(made.exit_loops[old:]),
                logprobs=None if made.logprobs is None else list(made.logprobs[old:]),
                token_logprobs=choice.token_logprobs[old : len(made.token_ids)],
                finish_reason=made.finish_reason,
                stop_reason=made.stop_reason,
                error=choice.error,
                cached_tokens=output.num_cached_tokens,
                fingerprint=output.fingerprint,
                segments=made.segments,
                sampling_mask=list(made.sampling_mask.token_ids[old:])
                if made.sampling_mask
                else None,
                snapshot=request.take_snapshot(),
            )
