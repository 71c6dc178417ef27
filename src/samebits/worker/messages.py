"""The messages between a client and its engine process.

A job is a group of requests from one API call.
"""

from collections import abc
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ..backends.specs import Array
from ..config import EngineConfig
from ..engine.records import Stats
from ..engine.request import ResumeState
from ..engine.transcript import Generated
from ..engine.updates import Running
from ..intake.checked import Checked, ModelInfo
from ..outputs import Logprobs, Segment
from ..storage.snapshots import Snapshot
from ..util.errors import EngineError, RequestError


class Submit(NamedTuple):
    """Submits a job. All of its requests are accepted, or none."""

    job: str
    requests: abc.Sequence[Checked]
    resume: ResumeState  # a job that is resumed has one request


class Abort(NamedTuple):
    job: str


class Interrupt(NamedTuple):
    """Ends a job early. Unlike after `Abort`, its last deltas still come."""

    job: str


class Command(NamedTuple):
    """Calls a method of the engine or of its `Updates`. "abort" interrupts every job."""

    name: Literal[
        "abort",
        "drain",
        "pause",
        "resume",
        "update_weights",
        "sleep",
        "wake_up",
        "reset_prefix_cache",
        "load_adapter",
        "unload_adapter",
        "fingerprint_under",
    ]
    arguments: tuple[Any, ...] = ()
    running: Running = "wait"  # for a pause, an update or a sleep

    @property
    def drains(self) -> bool:
        """Whether the command waits for running requests to finish."""
        return self.name in ("drain", "pause", "update_weights", "sleep") and self.running == "wait"


class Outcome(NamedTuple):
    """The result of the oldest unanswered command."""

    info: ModelInfo
    error: RequestError | EngineError | None = None
    value: Any = None  # the method's return value


class Ready(NamedTuple):
    info: ModelInfo
    config: EngineConfig


class Acceptance(NamedTuple):
    job: str
    error: RequestError | EngineError | None
    choices: int  # how many will run


@dataclass(kw_only=True)
class Delta:
    """The output that one choice has gained."""

    job: str
    prompt: int
    choice: int
    first: bool
    token_ids: list[int]
    text: str
    exit_loops: list[int]
    logprobs: list[Logprobs] | None = None
    token_logprobs: list[float] = field(default_factory=list)  # if the request has a source
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    error: RequestError | EngineError | None = None  # with the finish reason "error"
    cached_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None  # the client adds these to the first delta
    fingerprint: str | None = None
    segments: abc.Sequence[Segment] = ()  # of the whole choice so far
    sampling_mask: list[list[int]] | None = None
    pooled: Array | None = None  # a pooling request's whole result
    snapshot: Snapshot | None = None  # set on one delta of a job that only prefills


def join(deltas: list[Delta]) -> list[Delta]:
    """Merge deltas into one for each choice, in order of index."""
    choices: dict[tuple[int, int], list[Delta]] = {}
    for delta in deltas:
        choices.setdefault((delta.prompt, delta.choice), []).append(delta)
    return [
        replace(
            choice_deltas[0],
            token_ids=[token for delta in choice_deltas for token in delta.token_ids],
            text="".join(delta.text for delta in choice_deltas),
            logprobs=choice_deltas[0].logprobs
            and [x for delta in choice_deltas for x in delta.logprobs or ()],
            sampling_mask=choice_deltas[0].sampling_mask
            and [x for delta in choice_deltas for x in delta.sampling_mask or ()],
            token_logprobs=[x for delta in choice_deltas for x in delta.token_logprobs],
            exit_loops=[depth for delta in choice_deltas for depth in delta.exit_loops],
            finish_reason=choice_deltas[-1].finish_reason,
            stop_reason=choice_deltas[-1].stop_reason,
            error=choice_deltas[-1].error,
            segments=choice_deltas[-1].segments,
        )
        for _, choice_deltas in sorted(choices.items())
    ]


def generated(deltas: list[Delta], choices: int) -> list[Generated]:
    """What each choice of one prompt has generated in these deltas, which may be nothing."""
    found = [Generated([], [], None, [], "", None, None)] * choices
    for whole in join(deltas):
        found[whole.choice] = Generated(*(getattr(whole, name) for name in Generated._fields))
    return found


class PromptScores(NamedTuple):
    """A prompt's logprobs from `start` on. They start again from 0 after an update."""

    job: str
    prompt: int
    start: int
    logprobs: list[Logprobs | None]


@dataclass(kw_only=True)
class Report:
    """The results and statistics of one step."""

    deltas: list[Delta]
    prompt_scores: list[PromptScores]
    started: list[tuple[str, int]]  # each (job, prompt) that was scheduled for the first time
    stats: Stats
    seconds: float
    computed: int  # positions computed
    preemptions: int
    drafting_sequences: int
    drafted: int
    accepted: int
    encoded_tiles: int
