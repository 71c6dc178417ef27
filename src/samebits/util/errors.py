"""The errors that say whose fault a failure is.

They cross processes, and clients see their messages.
"""

import contextlib
from collections.abc import Iterator

TOO_LONG = "This model's maximum context length is"  # clients recognise an overflow by these words


class RequestError(ValueError):
    """The request asks for something that cannot be done."""


class EngineError(RuntimeError):
    """The engine failed on a valid request."""


class Aborted(EngineError):
    """The server was told to end the request."""


def too_long(max_model_len: int, length: str) -> ValueError:
    return ValueError(
        f"{TOO_LONG} {max_model_len} tokens (max_model_len), but the prompt has {length}"
    )


def too_long_for_memory(capacity: int, excess: str) -> RequestError:
    return RequestError(
        f"{TOO_LONG} {capacity} tokens with the memory that was free for the cache, but {excess}; "
        "free some memory, or set kv_cache_memory_bytes"
    )


@contextlib.contextmanager
def naming(noun: str, index: int, among: int | None = None) -> Iterator[None]:
    """Prefix a ValueError with the item that caused it, unless there is only one item."""
    try:
        yield
    except ValueError as error:
        raise ValueError(error if among == 1 else f"{noun} {index}: {error}") from None
