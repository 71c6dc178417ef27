"""Scores an answer against a line's `expected`."""

import math
import pkgutil
import re
import runpy
import string
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from numbers import Real
from typing import Any

from ..util import checks

ScoreFunction = Callable[[str, Any], float]  # takes the answer and `expected`
Scorer = Callable[[str, Mapping[str, Any]], float | None]  # takes the line's keys; None is unscored

# A stated letter, or else one that stands alone at the start, or else one in brackets or bold.
LETTER_FORMS = (
    r"(?i:answer|option|choice)(?: is)?[\s:*]*\(?([A-Z])\b(?! [a-z])",
    r"\A\W*([A-Z])\s*(?:[).:*\n]|\Z)",
    r"[(\[{*]([A-Z])[)\]}*]",
)


def scorer_for(score: str | ScoreFunction | None, pattern: str | None) -> Scorer:
    if pattern is not None:
        if score not in (None, "pattern"):
            raise ValueError("give pattern or another score, not both")
        return _by_pattern(pattern)
    if score in (None, "exact"):
        return lambda answer, line: _matches(answer, line.get("expected"))
    if score == "choice":
        return _by_choice
    if score == "pattern":
        raise ValueError('the score "pattern" needs a pattern')
    assert score is not None
    function = _import(score) if isinstance(score, str) else score

    def by_function(answer: str, line: Mapping[str, Any]) -> float | None:
        value = function(answer, line.get("expected"))
        value = value.item() if hasattr(value, "item") else value
        if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
            checks.refuse("the score function's result", "a finite number, or None", value)
        return None if value is None else float(value)

    return by_function


def _matches(answer: str, expected: Any) -> float | None:
    """Whether the answer is the expected one, or one of a list, but for outer white space."""
    if expected is None:
        return None
    accepted = expected if isinstance(expected, list) else [expected]
    return float(any(_is_the_same(answer.strip(), one) for one in accepted))


def _is_the_same(answer: str, expected: Any) -> bool:
    if isinstance(expected, bool):
        return answer.lower() == str(expected).lower()
    if not isinstance(expected, int | float):
        return answer == str(expected).strip()
    try:  # a data frame writes 4 as 4.0
        return Decimal(answer) == Decimal(str(expected))
    except InvalidOperation:
        return False


def _by_pattern(pattern: str) -> Scorer:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the pattern is not a regular expression: {error}") from None

    def score(answer: str, line: Mapping[str, Any]) -> float | None:
        found = [match[min(compiled.groups, 1)] or "" for match in compiled.finditer(answer)]
        if line.get("expected") is None:
            return float(bool(found))
        return _matches(found[-1], line["expected"]) if found else 0.0

    return score


def _by_choice(answer: str, line: Mapping[str, Any]) -> float | None:
    if (expected := line.get("expected")) is None:
        return None
    options = [str(option).strip() for option in checks.items("choices", line.get("choices") or [])]
    letters = dict(zip(options, string.ascii_uppercase, strict=False))
    if isinstance(expected, int | float) and expected in range(len(options) or 26):
        expected = string.ascii_uppercase[int(expected)]
    elif (text := str(expected).strip()) in letters:
        expected = letters[text]
    elif not re.fullmatch("[A-Z]", expected := text.strip("().").upper()):
        checks.refuse("expected", "a letter, an index from 0, or one of choices", line["expected"])
    if (spelt := answer.strip().removesuffix(".")) in letters:
        return float(letters[spelt] == expected)
    found = next(filter(None, (re.findall(form, answer) for form in LETTER_FORMS)), [None])
    return float(found[-1] == expected)


def _import(name: str) -> ScoreFunction:
    place, _, function = name.rpartition(":")
    if not place:
        checks.refuse("score", "exact, choice, FILE.py:FUNCTION or MODULE:FUNCTION", name)
    try:
        return (
            runpy.run_path(place)[function] if place.endswith(".py") else pkgutil.resolve_name(name)
        )
    except (ImportError, AttributeError, KeyError, OSError) as error:
        raise ValueError(f"cannot load the score function {name}: {error!r}") from None
