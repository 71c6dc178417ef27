"""What a request gets back."""

from collections import abc
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")


class View(abc.Sequence[T]):
    """A read-only stretch of a list that only grows. It compares and adds as a list does."""

    __slots__ = ("_items", "_range")

    def __init__(self, items: abc.Sequence[T], start: int = 0, stop: int | None = None) -> None:
        self._items, self._range = items, range(start, len(items) if stop is None else stop)

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._items[i] for i in self._range[index]]
        return self._items[self._range[index]]

    def __iter__(self) -> Iterator[T]:
        return iter(self._items[self._range.start : self._range.stop])

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, View | list) else NotImplemented

    def __add__(self, other: abc.Sequence[T]) -> list[T]:
        return [*self, *other]

    def __radd__(self, other: abc.Sequence[T]) -> list[T]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


Logprobs: TypeAlias = dict[int, Logprob]


@dataclass(frozen=True)
class SamplingMask:
    token_ids: abc.Sequence[list[int]]  # for each token, those that it was drawn from


@dataclass(frozen=True)
class CompletionOutput:
    """One choice, so far. `finish_reason` is None, "stop", "length" or "error"."""

    index: int
    _pieces: abc.Sequence[str] = field(repr=False)  # the text that each token released
    token_ids: abc.Sequence[int]
    logprobs: abc.Sequence[Logprobs] | None
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: int | str | None
    exit_loops: abc.Sequence[int]
    sampling_mask: SamplingMask | None = None
    # From `LLM.chat`: the reply in OpenAI's form, with any "reasoning" and "tool_calls" parsed.
    message: dict[str, Any] | None = field(default=None, compare=False)

    @cached_property
    def text(self) -> str:
        return "".join(self._pieces)

    def finished(self) -> bool:
        return self.finish_reason is not None

    def __repr__(self) -> str:
        shown = {name: x for name, x in vars(self).items() if not name.startswith("_")}
        listed = (f"{name}={x!r}" for name, x in ({"text": self.text} | shown).items())
        return f"CompletionOutput({', '.join(listed)})"


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: abc.Sequence[int]
    prompt_logprobs: abc.Sequence[Logprobs | None] | None
    num_cached_tokens: int
    seed: int
    finished: bool
    outputs: list[CompletionOutput]
    fingerprint: str | None = field(default=None, compare=False)  # of its weights and adapter


@dataclass(frozen=True, eq=False)
class PoolingOutput:
    data: Any  # a float32 NumPy array: one row, or for a task by token, a row for each

    @property
    def embedding(self) -> list[float]:
        return self.data.tolist()

    @property
    def probs(self) -> list[float]:
        return self.data.tolist()

    @property
    def score(self) -> float:
        return self.data.item()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PoolingOutput):
            return NotImplemented
        return bool(self.data.tolist() == other.data.tolist())


@dataclass(frozen=True)
class PoolingRequestOutput:
    """It comes once. With an `error`, its data is empty."""

    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    error: str | None = None
    finished: bool = True
    fingerprint: str | None = None


def with_lists(output: RequestOutput) -> RequestOutput:
    """The same output with plain lists in place of views."""

    def plain(value: Any) -> Any:
        lists = {name: list(x) for name, x in vars(value).items() if isinstance(x, View)}
        masks = {name: plain(x) for name, x in vars(value).items() if isinstance(x, SamplingMask)}
        return replace(value, **lists, **masks)

    return replace(plain(output), outputs=[plain(choice) for choice in output.outputs])
