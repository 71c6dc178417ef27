"""What a request gets back."""

import math
from collections import abc
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .params import LoRARequest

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


def finite(logprob: float) -> float:
    """A logprob that JSON can hold, since JSON has no infinities."""
    return logprob if math.isfinite(logprob) else -9999.0


@dataclass(frozen=True)
class SamplingMask:
    token_ids: abc.Sequence[list[int]]  # for each token, the tokens that sampling chose among


class Segment(NamedTuple):
    """A run of a choice's tokens that one set of weights made. Positions count output tokens."""

    fingerprint: str
    start: int
    stop: int


@dataclass
class CompletionOutput:
    """One choice, so far. `finish_reason` is None, "stop", "length", "abort" or "error"."""

    index: int
    text: str
    token_ids: abc.Sequence[int]
    cumulative_logprob: float | None
    logprobs: abc.Sequence[Logprobs] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    exit_loops: abc.Sequence[int] = ()
    sampling_mask: SamplingMask | None = None
    # From `LLM.chat`: the reply in OpenAI's form, with any "reasoning" and "tool_calls" parsed.
    message: dict[str, Any] | None = field(default=None, compare=False)
    lora_request: LoRARequest | None = field(default=None, compare=False)

    segments: abc.Sequence[Segment] = field(default=(), compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. Releases 0.1.0 and 0.2.0 stored the text in pieces."""
        vars(self).update({"text": "".join(state.pop("_pieces", ()))} | state)


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: abc.Sequence[int]
    prompt_logprobs: abc.Sequence[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: None = None  # as in vLLM's `LLM`, which keeps no timings by default
    lora_request: LoRARequest | None = field(default=None, compare=False)
    num_cached_tokens: int = 0
    seed: int | None = None  # None if the request gave only a noise key
    noise_key: int | None = None
    # Covers the weights and the adapter. After an update in mid-answer, it is the latest segment's.
    fingerprint: str | None = field(default=None, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. In releases 0.1.0 and 0.2.0, the seed was the noise key."""
        vars(self).update({"noise_key": state["seed"]} | state)


@dataclass(eq=False)
class PoolingOutput:
    data: Any  # a float32 NumPy array: one row, or one for each token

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


@dataclass
class PoolingRequestOutput:
    """A pooling request's only output. If it has an `error`, its data is empty."""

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
