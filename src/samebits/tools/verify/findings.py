"""Prompts, answers and their comparison."""

import itertools
import random
from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

QUESTIONS = [
    "Write a short story about a lighthouse keeper.",
    "Explain how a rainbow forms.",
    "List some uses of copper, and say why it suits each.",
    "Describe a busy market in the morning.",
]
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "top_p": 0.95, "seed": 7},
}


class Answer(NamedTuple):
    tokens: list[tuple[Any, Any]]  # each with its logprobs
    text: str
    finish_reason: str | None

    @property
    def length(self) -> int:
        """The answer's length in tokens, or in words if the server gives no logprobs."""
        return len(self.tokens) or len(self.text.split())


@dataclass(frozen=True, kw_only=True)
class Finding:
    check: str
    evidence: dict[str, int]  # counts that show whether the check did what its name says
    needs: abc.Collection[str]  # the counts that must be above zero
    compared: int
    tokens: int
    differences: list[str]

    @property
    def acted(self) -> str:
        return ", ".join(f"{count} {what}" for what, count in self.evidence.items())

    @property
    def problem(self) -> str | None:
        if self.differences:
            return f"{self.check}, request {self.differences[0]}"
        if not self.tokens:
            return f"{self.check} shows nothing: no tokens were compared"
        if missing := [what for what in self.needs if not self.evidence[what]]:
            return f"{self.check} shows nothing: there were no {' and no '.join(missing)}"
        return None


def story(sentences: int, seed: int) -> str:
    """Plain text, of about eight tokens a sentence."""
    pick = random.Random(seed).choice
    who = ["baker", "pilot", "farmer", "teacher", "doctor", "sailor"]
    did = ["found", "sold", "painted", "lost", "carried", "mended"]
    what = ["red door", "small boat", "heavy book", "wooden chair", "silver key", "paper map"]
    return " ".join(f"The {pick(who)} {pick(did)} a {pick(what)}." for _ in range(sentences))


def compare(
    check: str,
    expected: Mapping[str, Answer],
    found: Mapping[str, Answer],
    evidence: dict[str, int],
    needs: abc.Collection[str] = (),
) -> Finding:
    differing = [name for name in expected if expected[name] != found[name]]
    differences = [
        f"{name}: {_first_difference(expected[name], found[name])}" for name in differing
    ]
    return Finding(
        check=check,
        evidence=evidence,
        needs=needs,
        compared=len(expected),
        tokens=sum(answer.length for answer in expected.values()),
        differences=differences,
    )


def _first_difference(one: Answer, other: Answer) -> str:
    pairs = itertools.zip_longest(one.tokens, other.tokens, fillvalue=("(the end)", None))
    for index, (a, b) in enumerate(pairs):
        if a[0] != b[0]:
            return f"token {index} was {a[0]!r}, then {b[0]!r}"
        if a != b:
            return f"token {index}, {a[0]!r}, had the logprobs {a[1]}, then {b[1]}"
    if one.text == other.text:
        return f"the finish reason was {one.finish_reason}, then {other.finish_reason}"
    at = next(i for i in itertools.count() if one.text[i : i + 1] != other.text[i : i + 1])
    return f"from character {at} the text was {one.text[at:][:20]!r}, then {other.text[at:][:20]!r}"
