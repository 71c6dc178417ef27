"""Holds back a stop token or a stop string that would leave a constrained output incomplete."""

import contextlib
from collections import deque

from ..grammars.cursor import GrammarState
from ..grammars.sandbox import TooCostly
from ..intake.checked import CheckedRequest
from ..text.tokenizer import Tokenizer
from ..util.errors import EngineError

MAX_CHARACTER_BYTES = 4


class GrammarStops:
    """One choice's latest tokens, each with the grammar's state before it."""

    def __init__(self, request: CheckedRequest, tokenizer: Tokenizer) -> None:
        self._request, self._tokenizer = request, tokenizer
        longest = max((len(stop.encode()) for stop in request.params.stop or ()), default=0)
        # A stop string cannot begin further back than this, since each token has at least one byte.
        self._recent = deque[tuple[GrammarState, bytes]](maxlen=longest + MAX_CHARACTER_BYTES)

    def may_stop_at(self, state: GrammarState, token: int) -> bool:
        """Whether this token, if it is a stop token, may end the output."""
        kept = self._request.params.include_stop_str_in_output
        return token not in self._request.stop_ids or state.may_stop_at(token, kept)

    def follow(self, state: GrammarState, token: int) -> None:
        """Note a token that adds to the text."""
        if self._request.params.stop and (data := self._tokenizer.token_bytes(token)):
            self._recent.append((state, data))

    def may_cut(self, dropped_bytes: int) -> bool:
        """Whether the text would follow the grammar without so many of its last bytes."""
        for state, data in reversed(self._recent):
            if dropped_bytes <= len(data):
                return self._completes(state, data[: len(data) - dropped_bytes])
            dropped_bytes -= len(data)
        return False

    def clear(self) -> None:
        """Drop the stored states, which keep the grammar's process alive."""
        self._recent.clear()

    def _completes(self, state: GrammarState, data: bytes) -> bool:
        with contextlib.suppress(TooCostly, EngineError):
            for token in map(self._tokenizer.byte_token, data):
                if token is None or (state := state.after(token)).failure:
                    return False
            return state.is_complete
        return False
