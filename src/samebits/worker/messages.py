"""What passes between a client and its engine process. A job is requests that belong together."""

from collections import abc
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ..backends.ops import Array
from ..config import EngineConfig
from ..engine.records import Stats
from ..engine.request import ResumeState
from ..intake.checked import Checked, ModelInfo
from ..outputs import Logprobs
from ..storage.snapshots import Snapshot
from ..util.errors import EngineError, RequestError


class Submit(NamedTuple):
    """All of a job's requests are accepted, or none."""

    job: str
    requests: abc.Sequence[Checked]
    resume: ResumeState  # a job that is resumed has one request


class Abort(NamedTuple):
    job: str


class Command(NamedTuple):
    """Calls a method of the engine, or with "abort" ends every request."""

    name: Literal[
        "abort",
        "drain",
        "update_weights",
        "sleep",
        "wake_up",
        "reset_prefix_cache",
        "load_adapter",
        "unload_adapter",
        "fingerprint_under",
    ]
    arguments: tuple[Any, ...] = ()

    @property
    def drains(self) -> bool:
        """Whether it waits for the requests that are under way."""
        return self.name in ("drain", "update_weights", "sleep")


class Outcome(NamedTuple):
    """Of the oldest command that had none."""

    info: ModelInfo
    error: RequestError | EngineError | None = None
    value: Any = None  # that the method returned


class Ready(NamedTuple):
    info: ModelInfo
    config: EngineConfig


class Acceptance(NamedTuple):
    job: str
    error: RequestError | EngineError | None
    choices: int  # how many will run


@dataclass(kw_only=True)
class Delta:
    """What one choice has gained."""

    job: str
    prompt: int
    choice: int
    first: bool
    token_ids: list[int]
    text: str
    exit_loops: list[int]
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    error: RequestError | EngineError | None = None  # with the finish reason "error"
    cached_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None  # the client adds them to the first
    fingerprint: str | None = None
    sampling_mask: list[list[int]] | None = None
    pooled: Array | None = None  # all that a pooling request gets
    snapshot: Snapshot | None = None  # with one delta of a job that only prefills


def join(deltas: list[Delta]) -> list[Delta]:
    """One delta for each choice, in order of index."""
    choices: dict[tuple[int, int], list[Delta]] = {}
    for delta in deltas:
        choices.setdefault((delta.prompt, delta.choice), []).append(delta)
    return [
        replace(
            own[0],
            token_ids=[token for delta in own for token in delta.token_ids],
            text="".join(delta.text for delta in own),
            logprobs=own[0].logprobs and [x for delta in own for x in delta.logprobs or ()],
            sampling_mask=own[0].sampling_mask
            and [x for delta in own for x in delta.sampling_mask or ()],
            exit_loops=[depth for delta in own for depth in delta.exit_loops],
            finish_reason=own[-1].finish_reason,
            stop_reason=own[-1].stop_reason,
            error=own[-1].error,
        )
        for _, own in sorted(choices.items())
    ]


class PromptScores(NamedTuple):
    """The next stretch of a prompt's logprobs."""

    job: str
    prompt: int
    logprobs: list[Logprobs | None]


@dataclass(kw_only=True)
class Report:
    """One step."""

    deltas: list[Delta]
    prompt_scores: list[PromptScores]
    started: list[tuple[str, int]]  # (job, prompt) of those that were scheduled for the first time
    stats: Stats
    seconds: float
    computed: int  # positions
    preemptions: int
    drafting_sequences: int
    drafted: int
    accepted: int
    encoded_tiles: int
