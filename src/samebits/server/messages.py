"""What passes between the server and its engine process."""

from typing import NamedTuple

from ..config import EngineConfig
from ..intake import ModelInfo, Order
from ..outputs import Logprobs


class Submit(NamedTuple):
    """One HTTP request: all of its prompts are accepted, or none."""

    job: str
    orders: list[Order]


class Abort(NamedTuple):
    job: str


class Ready(NamedTuple):
    info: ModelInfo
    config: EngineConfig


class Verdict(NamedTuple):
    job: str
    refusal: str | None


class Delta(NamedTuple):
    """What one choice has gained."""

    job: str
    prompt: int
    choice: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    exit_loops: list[int]
    finish_reason: str | None
    stop_reason: int | str | None
    first: bool
    cached_tokens: int
    prompt_logprobs: list[Logprobs | None] | None  # with the first


class Report(NamedTuple):
    """One step."""

    deltas: list[Delta]
    started: list[tuple[str, int]]  # (job, prompt) of those that were scheduled for the first time
    seconds: float
    running: int
    waiting: int
    cache_usage: float
    preemptions: int
    drafts: int
    drafted: int
    accepted: int
