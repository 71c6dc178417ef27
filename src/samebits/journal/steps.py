"""A step, which is one prompt and its answer, as the record holds it."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Self

Json = dict[str, Any]
TopLogprobs = list[list[Any]]  # pairs of a token id and its logprob

UNFINISHED = ("abort", "error")  # the finish reasons of an answer that is only a beginning


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The model that answered, and what it takes to load that model again."""

    fingerprint: str
    parts: Json  # the fingerprint's
    model: str | None = None  # None if another process's server answered
    options: Json = field(default_factory=dict)  # the options that change answers
    updates: list[str] = field(default_factory=list)  # folders of later weights, in order
    adapter: str | None = None  # the folder of an adapter that the request chose
    release: str = ""

    def differences(self, other: "Setup") -> list[str]:
        """The names of the fingerprint's parts that differ."""
        names = self.parts | other.parts
        return [name for name in names if self.parts.get(name) != other.parts.get(name)]


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    message: Json | None  # a chat's reply, parsed
    finish_reason: str
    stop_reason: int | str | None
    token_ids: list[int]
    tokens: list[str]  # as text, for readers that have no tokenizer
    logprobs: list[float]
    top_logprobs: list[TopLogprobs] | None  # only if the request asked for logprobs
    exit_loops: list[int] | None  # only for a looped model
    segments: list[Json] | None = None  # only if the weights changed in mid-answer

    def made_under(self, fingerprint: str) -> "Answer":
        """The beginning of the answer that came before any other weights, as if it were aborted."""
        if not self.segments:
            return self
        stop = self.segments[0]["stop"] if self.segments[0]["fingerprint"] == fingerprint else 0
        lists = ("token_ids", "tokens", "logprobs", "top_logprobs", "exit_loops")
        cut: Json = {name: (getattr(self, name) or [])[:stop] for name in lists}
        return replace(self, finish_reason="abort", **cut)


@dataclass(frozen=True, kw_only=True)
class Step:
    setup: Setup
    request: Json | None = None  # the HTTP body, with any stored history filled in
    source: Json  # the chat turn or the prompt, in no API's terms
    prompt_token_ids: list[int]
    prompt_logprobs: list[TopLogprobs | None] | None
    answers: list[Answer]
    params: Json
    seed: int | None
    noise_key: int
    route: str | None = None  # None for a call in Python
    response_id: str | None = None
    started: float = 0.0  # in Unix time
    first_token_seconds: float | None = None
    seconds: float = 0.0
    cached_tokens: int = 0
    is_redacted: bool = False  # it spelt an API key, so it has no token ids

    @property
    def noise_offset(self) -> int:
        """The noise position of the first output token."""
        return int(self.params.get("noise_offset", len(self.prompt_token_ids)))

    def as_json(self) -> Json:
        return vars(self) | {"setup": vars(self.setup), "answers": list(map(vars, self.answers))}

    @classmethod
    def from_json(cls, given: Json) -> Self:
        step, answers = cls(**given), [Answer(**answer) for answer in given["answers"]]
        return replace(step, setup=Setup(**given["setup"]), answers=answers)


@dataclass(frozen=True)
class Placed:
    """A step and its place in an episode. Steps are numbered from 1, in the order they ended."""

    episode: str
    number: int
    parent: int | None  # the number of the step that it follows
    step: Step

    @property
    def name(self) -> str:
        return f"{self.episode}:{self.number}"

    def as_json(self) -> Json:
        return {"step": self.number, "parent": self.parent} | self.step.as_json()


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
