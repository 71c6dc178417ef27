"""The lines of a rollout file. Each is one choice, with all that it takes to compute it again."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..intake.source import describe_params
from ..outputs import RequestOutput, finite
from ..params import SamplingParams
from ..util.files import open_text


class ClaimedSegment(BaseModel):
    fingerprint: str
    start: int
    stop: int


class Rollout(BaseModel):
    version: Literal[1]
    prompt_token_ids: list[int]
    sampling_params: dict[str, Any]
    noise_key: int
    index: int = 0
    token_ids: list[int]
    logprobs: list[float] | None = None
    exit_loops: list[int] | None = None
    segments: list[ClaimedSegment]


def rollout_lines(output: RequestOutput, params: SamplingParams) -> Iterator[str]:
    """A line for each choice of a request's last output. `params` are those that it was given."""
    if not output.finished or any(
        len(x.token_ids) != (x.segments[-1].stop if x.segments else 0) for x in output.outputs
    ):
        raise ValueError("a rollout needs a request's last output, and not a delta")
    for choice in output.outputs:
        scored = zip(choice.token_ids, choice.logprobs or (), strict=False)
        line = {
            "version": 1,
            "prompt_token_ids": list(output.prompt_token_ids),
            "sampling_params": describe_params(params),
            "noise_key": output.noise_key,
            "index": choice.index,
            "token_ids": list(choice.token_ids),
            "logprobs": [finite(entries[token].logprob) for token, entries in scored] or None,
            "exit_loops": list(choice.exit_loops),
            "segments": [segment._asdict() for segment in choice.segments],
        }
        yield json.dumps(line) + "\n"


def read_rollouts(path: Path) -> Iterator[tuple[int, Rollout]]:
    """Each rollout, with its line's number."""
    with open_text(path, errors="replace") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, Rollout.model_validate_json(line)
            except ValidationError as error:
                problem = error.errors()[0]
                cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
                raise ValueError(f"line {number} of {path} is not a rollout: {cause}") from None
