"""What the step needs of a request and its choices, whether they generate or pool."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..execution.reading import SpanResult
from ..execution.sampler import Sampler
from ..grammars.cursor import GrammarCursor
from ..scheduling.sequence import Sequence
from ..util.errors import EngineError, RequestError

if TYPE_CHECKING:
    from .open_requests import AnyRequest


class Taken(NamedTuple):
    """What a choice made of a span that landed."""

    tokens: list[tuple[int, int]]  # the kept tokens, each with its depth
    has_output: bool = False  # whether this step returns its request's output
    needs_snapshot: bool = False  # whether another engine will go on from its cache


class Choice(Protocol):
    seq: Sequence

    @property
    def request(self) -> "AnyRequest": ...

    @property
    def sampler(self) -> Sampler | None: ...

    @property
    def cursor(self) -> GrammarCursor | None: ...

    @property
    def done(self) -> bool: ...

    def take(self, result: SpanResult) -> Taken: ...

    def transcribe(self) -> None:
        """Make the text and logprob entries that `take` has left for later."""

    def fail(self, error: RequestError | EngineError) -> None: ...

    def abort(self) -> None:
        """End here, and keep what has been generated."""

    def restart(self) -> None:
        """Forget the unfinished prompt logprobs or pooled rows, since the weights will change."""
