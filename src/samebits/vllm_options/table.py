"""Sorts keywords into samebits' own, those that make no difference here, and those that are
refused.
"""

import dataclasses
import difflib
import functools
import logging
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from ..util.fields import decoded
from . import other_engines

log = logging.getLogger(__name__)

T = TypeVar("T")

# Samples of a value. Their types tell a command line how many words follow a flag.
SWITCH: bool = False
VALUE: str = ""
LIST: list[str] = []


class KeywordError(ValueError, TypeError):
    """An error for an unknown keyword.

    It is a ValueError, and also the TypeError that Python would raise.
    """


@dataclass(frozen=True, kw_only=True)
class KeywordTable:
    """vLLM's keywords for one function or class.

    A keyword that the caller itself has always belongs to the caller.
    """

    noun: str
    # Accepted with any value. Each has a sample.
    ignored: Mapping[str, Any] = field(default_factory=dict)
    # Accepted if None, or one of these values, or approved by one of these functions. The first is
    # the sample.
    neutral: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    advice: Mapping[str, str] = field(default_factory=dict)
    # Rewrites vLLM's spellings of options that samebits has.
    translate: Callable[[dict[str, Any]], dict[str, Any]] = dict
    none_is_default: bool = False

    @property
    def samples(self) -> dict[str, Any]:
        return {**self.ignored, **{name: values[0] for name, values in self.neutral.items()}}

    def sift(
        self,
        given: Mapping[str, Any],
        accepted: Mapping[str, Any],
        spell: Callable[[str], str] = str,
    ) -> dict[str, Any]:
        """The keywords of `given` that are in `accepted`, a mapping of annotations.

        One error names all others that cannot be dropped.
        """
        given = self.translate({str(name): x for name, x in given.items()})
        found = (self._problem(name, x, accepted, spell) for name, x in given.items())
        if problems := [problem for problem in found if problem]:
            raise KeywordError("\n".join(problems))
        for name, value in given.items():
            if name in self.ignored and name not in accepted and value:
                _note_once(spell(name), self.advice.get(name))
        kept = {name: x for name, x in given.items() if name in accepted}
        return {k: x for k, x in kept.items() if x is not None} if self.none_is_default else kept

    def _problem(
        self, name: str, value: Any, accepted: Mapping[str, Any], spell: Callable[[str], str]
    ) -> str | None:
        if name in accepted:
            choices = _choices(accepted[name]) if name in self.advice else []
            if not choices or value is None or value in choices:
                return None
            problem = f"must be one of {', '.join(map(repr, choices))}, got {reprlib.repr(value)}"
        elif name in self.neutral:
            if _is_neutral(value, self.neutral[name]):
                return None
            problem = f"is not supported as {reprlib.repr(value)}"
        elif name in self.ignored:
            return None
        else:
            return f"unknown {self.noun} {spell(name)}{self._hint(name, accepted, spell)}"
        advice = f"; {self.advice[name]}" if name in self.advice else ""
        return f"{spell(name)} {problem}{advice}"

    def _hint(self, name: str, accepted: Mapping[str, Any], spell: Callable[[str], str]) -> str:
        """What somebody who gave an unknown name has probably meant."""
        if advice := self.advice.get(name):
            return f"; {advice}"
        cutoff = 0.75 if len(name) < 8 else 0.86  # one slip is more of a short name
        longer = [x for x in accepted if x.startswith(name) and len(name) > 3]
        meant = (
            [x for x in other_engines.SYNONYMS.get(name, ()) if x in accepted]
            or difflib.get_close_matches(name, [*accepted, *self.samples], 1, cutoff)
            or longer[:3]
        )
        return f"; did you mean {' or '.join(map(spell, meant))}?" if meant else ""


def each(sample: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), sample)


def annotations(kind: Any) -> dict[str, Any]:
    return {x.name: x.type for x in dataclasses.fields(kind)}


def also_takes(vocabulary: KeywordTable) -> Callable[[type[T]], type[T]]:
    """A decorator that lets a dataclass accept a table's keywords.

    They do not become fields, so no flag or request gains them.
    """

    def decorate(kind: Any) -> Any:
        accepted, init, assign = annotations(kind), kind.__init__, kind.__setattr__

        @functools.wraps(init)
        def sifting_init(self: Any, /, *arguments: Any, **given: Any) -> None:
            init(self, *arguments, **vocabulary.sift(given, accepted))

        def sifting_assign(self: Any, name: str, value: Any) -> None:
            if name in vocabulary.neutral:  # nothing would ever read it
                vocabulary.sift({name: value}, accepted)
            assign(self, name, value)

        kind.__init__, kind.__setattr__ = sifting_init, sifting_assign
        return kind

    return decorate


def _is_neutral(value: Any, allowed: tuple[Any, ...]) -> bool:
    if (value := decoded(value)) is None:
        return True
    if getattr(value, "shape", ()):  # an array, for which == gives no yes or no
        return False
    return any(x(value) if callable(x) else value == x for x in (*allowed, "None"))


def _choices(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [choice for part in get_args(annotation) for choice in _choices(part)]


@functools.cache
def _note_once(name: str, advice: str | None) -> None:
    if advice:
        log.warning("%s has no effect in samebits; %s", name, advice)
    else:
        log.info("%s has no effect in samebits", name)
