"""Asks a model for recorded steps again, and says which of them come out differently."""

from collections.abc import Iterator
from dataclasses import replace
from sqlite3 import Row

from ..journal.reading import Reader
from ..journal.reruns import Rerun
from ..journal.steps import Json, Placed, Setup, Step
from .answerers import Answerer
from .differences import bit_difference, prompt_difference, token_difference

WINDOW = 128  # steps that run together
REDACTED = "it spelt an API key, so the record lacks its tokens"
# From the best to the worst: every bit is the same; only logprobs differ; a token differs; the step
# could not be asked.
RESULTS = ("same", "logprobs", "changed", "refused")


def replay(
    reader: Reader, groups: list[tuple[Setup, list[Row]]], model: Answerer
) -> Iterator[Json]:
    """A verdict on each step. Steps that need the same load come together."""
    for setup, rows in sorted(groups, key=lambda x: repr((x[0].model, x[0].options, x[0].updates))):
        for start in range(0, len(rows), WINDOW):
            steps = list(reader.load(rows[start : start + WINDOW]))
            reruns = [Rerun.of(x.step) for x in steps if not x.step.is_redacted]
            answers = iter(model.answer(setup, reruns))
            for placed in steps:
                yield judge(
                    placed, ValueError(REDACTED) if placed.step.is_redacted else next(answers)
                )


def judge(placed: Placed, again: Step | ValueError) -> Json:
    recorded, verdict = placed.step, {"episode": placed.episode, "step": placed.number}
    answers = [answer.made_under(recorded.setup.fingerprint) for answer in recorded.answers]
    recorded = replace(recorded, answers=answers)
    if isinstance(again, ValueError):
        return verdict | {"result": "refused", "error": str(again)}
    parts = {
        name: [recorded.setup.parts.get(name), again.setup.parts.get(name)]
        for name in recorded.setup.differences(again.setup)
    }
    prompt, token = prompt_difference(recorded, again), token_difference(recorded, again)
    bits = None if token else bit_difference(recorded, again)
    result = "changed" if token else "logprobs" if bits or prompt else "same"
    verdict |= {"result": result, "tokens": sum(len(x.token_ids) for x in recorded.answers)}
    return verdict | {
        "fingerprint_differences": parts,
        "input": prompt,
        "difference": token or bits,
    }
