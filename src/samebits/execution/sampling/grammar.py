"""Follows an output through its grammar, with llguidance."""

import functools
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...chat.formats import THINK, THINK_END
from ...scheduling.sequence import Sequence
from ...text.tokenizer import Tokenizer
from .masks import Mask, to_mask

SLOW_SECONDS = 0.005  # of CPU time for one token
MEMORY = 0.9  # the weight of the past in that estimate


class Vocabulary:
    """The masks that all of a model's grammars share."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Collection[int]) -> None:
        self.tokenizer, self.size = tokenizer, size
        self.eos, self._everything = to_mask(eos_ids, size), to_mask(range(size), size)
        self.unfinished = self._everything & ~self.eos
        self.think = to_mask(tokenizer.ids_of(THINK), size)

    def read_mask(self, bits: bytes) -> Mask:
        return np.frombuffer(bits, np.int32, len(self.eos)) & self._everything


@dataclass(eq=False)
class CompiledGrammar:
    vocabulary: Vocabulary
    matcher: Any
    mask: Mask
    seconds: float = 0.0  # that a mask has lately taken

    @property
    def slow(self) -> bool:
        """Then it gets no drafts, whose masks are made within a step."""
        return self.seconds > SLOW_SECONDS


@dataclass
class GrammarState:
    """A point in an output. It never changes, so trying a draft leaves nothing to roll back."""

    grammar: CompiledGrammar
    matcher: Any
    answer_mask: Mask
    phase: str  # "reasoning", "answer", or "open" while the model may still begin to reason
    tail: bytes = b""  # the end of the reasoning so far
    _next: dict[int, "GrammarState"] = field(default_factory=dict, init=False)

    @property
    def mask(self) -> Mask:
        vocabulary = self.grammar.vocabulary
        if self.phase == "reasoning":
            return vocabulary.unfinished
        return self.answer_mask | vocabulary.think if self.phase == "open" else self.answer_mask

    @property
    def error(self) -> str:
        """Why the matcher gave up, if it did. It then allows only an end token."""
        return self.matcher.get_error()

    def is_complete(self, last_token: int | None = None) -> bool:
        """Whether the output may end here, or after one more token."""
        if self.phase == "reasoning":
            return False
        if last_token is None:
            return bool((self.answer_mask & self.grammar.vocabulary.eos).any())
        matcher = self.matcher.deep_copy()
        return matcher.consume_token(last_token) and matcher.is_accepting()

    def after(self, token: int) -> "GrammarState":
        if token not in self._next:
            self._next[token] = self._advance(token)
        return self._next[token]

    def _advance(self, token: int) -> "GrammarState":
        vocabulary = self.grammar.vocabulary
        data = vocabulary.tokenizer.token_bytes(token)
        if self.phase == "reasoning":
            ended = THINK_END.encode() in self.tail + data
            return replace(
                self, phase="answer" if ended else "reasoning", tail=(self.tail + data)[-8:]
            )
        if self.phase == "open" and data == THINK.encode():
            return replace(self, phase="reasoning")
        began = time.thread_time()
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token)
        mask = vocabulary.read_mask(matcher.compute_bitmask())
        seconds = time.thread_time() - began
        self.grammar.seconds = MEMORY * self.grammar.seconds + (1 - MEMORY) * seconds
        return GrammarState(self.grammar, matcher, mask, "answer")


class GrammarCursor:
    """Where one sequence stands in a grammar, which starts after any reasoning."""

    def __init__(self, grammar: CompiledGrammar, seq: Sequence, phase: str) -> None:
        self.grammar, self.seq = grammar, seq
        self._state = GrammarState(grammar, grammar.matcher, grammar.mask, phase)
        self._position = seq.prompt_len
        self._lock = threading.Lock()

    @property
    def behind(self) -> bool:
        return self._position < len(self.seq.tokens)

    def state(self, drafts: Collection[int] = ()) -> GrammarState:
        """After the sequence's known tokens and `drafts`. Any thread may ask."""
        with self._lock:
            for token in self.seq.tokens[self._position :]:
                self._state = self._state.after(token)
                self._position += 1
            return functools.reduce(GrammarState.after, drafts, self._state)
