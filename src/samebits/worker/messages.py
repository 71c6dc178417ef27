"""What passes between the server and its engine process."""

from typing import NamedTuple

from ..config import EngineConfig
from ..engine.intake import ModelInfo, Order
from ..engine.request import Leg
from ..execution.storage.snapshots import Snapshot
from ..outputs import Logprobs


class Submit(NamedTuple):
    """One HTTP request: all of its prompts are accepted, or none."""

    job: str
    orders: list[Order]
    leg: Leg  # a job that is resumed has one order


class Abort(NamedTuple):
    job: str


class Ready(NamedTuple):
    info: ModelInfo
    config: EngineConfig


class Verdict(NamedTuple):
    job: str
    refusal: str | None
    choices: int  # how many will run


class Delta(NamedTuple):
    """What one choice has gained."""

    job: str
    prompt: int
    choice: int
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    exit_loops: list[int]
    finish_reason: str | None
    stop_reason: int | str | None
    first: bool
    cached_tokens: int
    prompt_logprobs: list[Logprobs | None] | None  # with the first
    snapshot: Snapshot | None = None  # with one delta of a job that only prefills
    text: str = ""  # the server spells it, so that it outlives any one engine


def join(deltas: list[Delta]) -> list[Delta]:
    """One delta for each choice, in order of index."""
    choices: dict[tuple[int, int], list[Delta]] = {}
    for delta in deltas:
        choices.setdefault((delta.prompt, delta.choice), []).append(delta)
    return [
        own[0]._replace(
            token_ids=[token for delta in own for token in delta.token_ids],
            logprobs=own[0].logprobs and [x for delta in own for x in delta.logprobs or ()],
            exit_loops=[depth for delta in own for depth in delta.exit_loops],
            finish_reason=own[-1].finish_reason,
            stop_reason=own[-1].stop_reason,
        )
        for _, own in sorted(choices.items())
    ]


class Report(NamedTuple):
    """One step."""

    deltas: list[Delta]
    started: list[tuple[str, int]]  # (job, prompt) of those that were scheduled for the first time
    seconds: float
    computed: int  # positions
    running: int
    waiting: int
    cache_usage: float
    swap_bytes: int
    preemptions: int
    drafts: int
    drafted: int
    accepted: int
