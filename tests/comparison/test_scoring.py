import pytest

from samebits.comparison.scoring import scorer_for

CITIES = ["Paris", "Oslo", "Rome"]


@pytest.mark.parametrize(
    ("score", "pattern", "answer", "expected", "value"),
    [
        (None, None, " Oslo\n", "Oslo", 1),
        (None, None, "oslo", "Oslo", 0),
        (None, None, "4", 4.0, 1),
        (None, None, "four", [4, "four"], 1),
        (None, None, "True", True, 1),
        (None, None, "anything", None, None),
        (None, r"-?\d+", "2 and 2 make 4.", 4, 1),
        (None, r"is (\w+)", "It is 4. No, it is 5.", 4, 0),
        (None, r"\d", "no digit", None, 0),
        ("choice", None, "A good guess: the answer is (B).", "B", 1),
        ("choice", None, "B) Oslo", 1, 1),
        ("choice", None, "Oslo.", "b", 1),
        ("choice", None, "A city.", "A", 0),
        ("choice", None, "**C**", "Rome", 1),
        ("operator:contains", None, "in Oslo", "Oslo", 1),
    ],
)
def test_scores(score, pattern, answer, expected, value):
    assert scorer_for(score, pattern)(answer, {"expected": expected, "choices": CITIES}) == value


@pytest.mark.parametrize(
    ("score", "pattern", "message"),
    [
        ("choice", "a", "not both"),
        (None, "(", "not a regular expression"),
        ("fuzzy", None, "exact, choice"),
        ("absent.py:f", None, "cannot load"),
        ("choice", None, "a letter, an index from 0, or one of choices"),
        (lambda *_: float("nan"), None, "a finite number"),
    ],
)
def test_refusals(score, pattern, message):
    with pytest.raises(ValueError, match=message):
        scorer_for(score, pattern)("A", {"expected": "Bergen", "choices": CITIES})
