"""What passes between the server and its engine process."""

from typing import NamedTuple

from ..config import EngineConfig
from ..execution.snapshots import Snapshot
from ..intake import ModelInfo, Order
from ..outputs import Logprobs
from ..request import Leg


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
