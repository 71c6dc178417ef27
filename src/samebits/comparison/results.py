"""What a comparison found: for each item, and in all."""

import itertools
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from ..journal.steps import Answer, Json, Step
from ..journal.transcripts import calls_of, messages_of, reply_of, text_of
from ..util.sequences import count_agreeing
from .intervals import CONFIDENCE, Difference, paired_difference
from .scoring import Scorer


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One sample on both sides. Each pair has A's value and then B's."""

    texts: tuple[str, str]
    scores: tuple[float | None, float | None]
    first_difference: Json | None

    @property
    def changed(self) -> bool:
        return self.first_difference is not None


@dataclass(frozen=True, kw_only=True)
class ItemResult:
    custom_id: str
    prompts: tuple[str, str] = ("", "")  # each side's last message
    expected: Any = None
    samples: list[Sample] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)  # of A's first sample
    kl: list[float] = field(default_factory=list)  # at each of those
    errors: tuple[str | None, str | None] = (None, None)

    @property
    def changed(self) -> bool:
        return any(sample.changed for sample in self.samples)

    @cached_property
    def scores(self) -> tuple[float, float] | None:
        """Each side's mean over the samples that both sides have a score for."""
        pairs: list[Any] = [x.scores for x in self.samples if None not in x.scores]
        if not pairs:
            return None
        return statistics.fmean(a for a, _ in pairs), statistics.fmean(b for _, b in pairs)

    @property
    def gain(self) -> float:
        return self.scores[1] - self.scores[0] if self.scores else 0.0


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `samebits.compare`. A is the model, and B is what it is compared against."""

    names: tuple[str, str]
    fingerprints: tuple[str, str]
    fingerprint_differences: list[str]
    results: list[ItemResult]

    @property
    def items(self) -> int:
        return len(self.results)

    @property
    def changed(self) -> int:
        """How many items have a sample whose answer differs."""
        return sum(item.changed for item in self.results)

    @property
    def won(self) -> list[str]:
        return [item.custom_id for item in self.results if item.gain > 0]

    @property
    def lost(self) -> list[str]:
        return [item.custom_id for item in self.results if item.gain < 0]

    @cached_property
    def difference(self) -> Difference | None:
        """B's mean score less A's, with its interval. None if no item has a score."""
        if not (scored := [item for item in self.results if item.scores]):
            return None
        values = {x for item in scored for one in item.samples for x in one.scores if x is not None}
        score_range = 1 if values <= {0, 1} else max(values) - min(values) or 1
        return paired_difference([item.gain for item in scored], score_range)

    @property
    def is_worse(self) -> bool:
        """Whether B's score is lower by more than noise, or B fails on an item that A answers."""
        fails = any(item.errors[1] and not item.errors[0] for item in self.results)
        return fails or bool(self.difference and self.difference.verdict == "worse")

    def totals(self) -> Json:
        samples = [sample for item in self.results for sample in item.samples]
        return {
            "items": self.items,
            "changed": self.changed,
            "samples": len(samples),
            "changed_samples": sum(sample.changed for sample in samples),
            "errors": sum(any(item.errors) for item in self.results),
            "won": len(self.won),
            "lost": len(self.lost),
            "score": self._score_totals(),
            "kl": self._kl_totals(),
        }

    def _score_totals(self) -> Json | None:
        if not (difference := self.difference):
            return None
        scored = [item.scores for item in self.results if item.scores]
        return {
            "a": statistics.fmean(a for a, _ in scored),
            "b": statistics.fmean(b for _, b in scored),
            "items": len(scored),
            "difference": difference.mean,
            "interval": [difference.low, difference.high],
            "confidence": CONFIDENCE,
            "verdict": difference.verdict,
            "items_needed": difference.items_needed,
        }

    def _kl_totals(self) -> Json | None:
        if not (kl := [value for item in self.results for value in item.kl]):
            return None
        mean, median = statistics.fmean(kl), statistics.median(kl)
        return {"tokens": len(kl), "mean": mean, "median": median, "max": max(kl)}

    def as_json(self) -> Json:
        sides = {
            side: {"name": name, "fingerprint": fingerprint}
            for side, name, fingerprint in zip("ab", self.names, self.fingerprints, strict=True)
        }
        results = [asdict(x) | {"changed": x.changed, "scores": x.scores} for x in self.results]
        rest = {"fingerprint_differences": self.fingerprint_differences, "results": results}
        return {"version": 1} | self.totals() | sides | rest


def judge(
    name: str,
    steps: tuple[Step, Step],
    lines: tuple[Mapping[str, Any], Mapping[str, Any]],
    scorer: Scorer,
    kl: list[float] | None,
) -> ItemResult:
    """An item's result. `kl` is None if the two vocabularies differ."""
    count, samples = max(len(step.answers) for step in steps), []
    # A greedy side has one answer, which stands for all of its samples.
    for a, b in itertools.islice(
        zip(*(itertools.cycle(x.answers) for x in steps), strict=False), count
    ):
        texts = _text(a), _text(b)
        scores = scorer(texts[0], lines[0]), scorer(texts[1], lines[1])
        parted = _first_difference(a, b, has_same_ids=kl is not None) if a.text != b.text else None
        samples.append(Sample(texts=texts, scores=scores, first_difference=parted))
    return ItemResult(
        custom_id=name,
        prompts=(text_of(messages_of(steps[0])[-1]), text_of(messages_of(steps[1])[-1])),
        expected=lines[0].get("expected"),
        samples=samples,
        tokens=steps[0].answers[0].tokens[: len(kl or ())],
        kl=kl or [],
    )


def _text(answer: Answer) -> str:
    """What is scored: an answer without its reasoning, and then any calls."""
    reply = reply_of(answer)
    return "\n".join(filter(None, [text_of(reply), *(call for _, call in calls_of(reply))]))


def _first_difference(a: Answer, b: Answer, has_same_ids: bool) -> Json:
    """The first differing token. A side's margin is its own token's logprob less the other's."""
    at = (
        count_agreeing(a.token_ids, b.token_ids)
        if has_same_ids
        else count_agreeing(a.tokens, b.tokens)
    )

    def side(own: Answer, other: Answer) -> Json | None:
        if at >= len(own.tokens):
            return None
        found = {"text": own.tokens[at], "logprob": own.logprobs[at], "margin": None}
        if has_same_ids and own.top_logprobs and at < len(other.tokens):
            top: dict[Any, Any] = dict(own.top_logprobs[at])
            others = [x for token, x in own.top_logprobs[at] if token != own.token_ids[at]]
            found["margin"] = own.logprobs[at] - top.get(other.token_ids[at], min(others))
            found["margin_is_a_lower_bound"] = other.token_ids[at] not in top
        return found

    return {"token": at, "a": side(a, b), "b": side(b, a)}
