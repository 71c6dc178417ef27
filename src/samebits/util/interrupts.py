"""Keeps Ctrl-C from landing in the middle of the engine's bookkeeping."""

import _signal  # type: ignore[import-not-found]
import threading
from typing import Any


class HeldInterrupts:
    """A context that defers SIGINT's handler until it exits.

    It uses `_signal`, the C module behind `signal`, whose enum wrappers cost more than a step's
    scheduling.
    """

    def __enter__(self) -> None:
        self._caught: tuple[Any, ...] = ()
        self._handler = _signal.getsignal(_signal.SIGINT)
        self._holding = (
            callable(self._handler) and threading.current_thread() is threading.main_thread()
        )
        if self._holding:
            _signal.signal(_signal.SIGINT, self._note)

    def __exit__(self, *_: object) -> None:
        if self._holding:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught)

    def _note(self, *arguments: Any) -> None:
        self._caught = arguments
