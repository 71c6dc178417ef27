"""Reads the prompts that a head is trained on."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ..batch.records import read_records
from ..chat.turn import ChatTurn
from ..intake.checked import CheckedRequest
from ..intake.intake import Intake
from ..params import SamplingParams
from ..server.limits import MAX_BODY_BYTES

GREEDY_EVERY = 3  # the other answers are sampled at temperature 1, so the head learns both kinds


class Prompt(NamedTuple):
    place: str  # its line and file, for messages
    fields: dict[str, Any]  # `prompt`, or `messages` and any `tools`

    def check(self, intake: Intake, index: int, max_tokens: int) -> CheckedRequest:
        temperature = float(index % GREEDY_EVERY > 0)
        params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=index)
        try:
            if "prompt" in self.fields:
                request = intake.check(self.fields["prompt"], params)
            else:
                request = intake.check_chat(ChatTurn(**self.fields), params).request
        except ValueError as error:
            raise ValueError(f"{self.place}: {error}") from None
        return request


def read_prompts(path: Path) -> list[Prompt]:
    prompts = []
    for number, text in read_records(path, MAX_BODY_BYTES):
        place = f"line {number} of {path}"
        try:
            prompts.append(Prompt(place, _fields(json.loads(text))))
        except json.JSONDecodeError as error:
            raise ValueError(f"{place} is not JSON: {error.msg} at column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from None
    if len(prompts) < 2:
        raise ValueError(f"{path} has {len(prompts)} prompts, and a head needs hundreds")
    return prompts


def _fields(line: Any) -> dict[str, Any]:
    """The prompt in a line, which may be a batch's line, or one of a dataset with answers."""
    line = line.get("body", line) if isinstance(line, dict) else None
    given = line.get("messages") or line.get("prompt") if isinstance(line, dict) else None
    if isinstance(given, str) and not line.get("messages"):
        return {"prompt": given}
    if not (given and isinstance(given, list) and all(isinstance(x, dict) for x in given)):
        raise ValueError('it must be an object with a list of "messages", or a "prompt"')
    has_answer = len(given) > 1 and given[-1].get("role") == "assistant"
    return {"messages": given[:-1] if has_answer else given, "tools": line.get("tools")}
