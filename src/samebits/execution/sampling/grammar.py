"""Constrains output to a grammar, through llguidance. The grammar starts after any reasoning."""

import functools
import threading
from collections import abc
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from ...chat.formats import THINK, THINK_END, opening_phase
from ...text.tokenizer import Tokenizer
from .rules import LIMITS, Constraint, write_grammar

Mask = NDArray[np.int32]


def to_mask(tokens: Collection[int], vocab: int) -> Mask:
    allowed = np.zeros(-(-vocab // 32) * 32, bool)
    allowed[[token for token in tokens if token < vocab]] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


class Grammars:
    """Compiles grammars for one model. Compiling releases the GIL."""

    def __init__(
        self, tokenizer: Tokenizer, vocab: int, eos_ids: Collection[int], thinks: bool
    ) -> None:
        self.tokenizer, self.vocab, self._thinks = tokenizer, vocab, thinks
        self._eos_ids = sorted(token for token in eos_ids if token < vocab)
        self.eos, self._everything = to_mask(eos_ids, vocab), to_mask(range(vocab), vocab)
        self.unfinished = self._everything & ~self.eos
        self.think = to_mask(tokenizer.ids_of(THINK), vocab)
        self._compile = functools.lru_cache(32)(self._compile_afresh)
        self._trie: Any = None
        self._lock = threading.Lock()

    def start(self, constraint: Constraint, prompt: abc.Sequence[int]) -> "GrammarState":
        phase = opening_phase(self.tokenizer, prompt, self._thinks)
        return GrammarState(self, *self._compile(write_grammar(constraint).lark), phase)

    def prepare(self) -> Any:
        """Index the vocabulary, which takes a second or so, once."""
        with self._lock:
            if self._trie is None:
                if not self.tokenizer.present or not self._eos_ids:
                    raise ValueError("structured output needs a tokenizer.json and an end token")
                size = max(self.vocab, self.tokenizer.size)
                self._trie = llguidance.LLTokenizer(self.tokenizer.source, size, self._eos_ids)
        return self._trie

    def mask_of(self, matcher: Any) -> Mask:
        return np.frombuffer(matcher.compute_bitmask(), np.int32, len(self.eos)) & self._everything

    def _compile_afresh(self, grammar: str) -> tuple[Any, Mask]:
        matcher = llguidance.LLMatcher(self.prepare(), grammar, log_level=0, limits=LIMITS)
        mask = self.mask_of(matcher)
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise ValueError(f"the output constraint cannot be enforced: {problem[:500].strip()}")
        return matcher, mask


@dataclass
class GrammarState:
    """A point in an output. It never changes, so trying a draft leaves nothing to roll back."""

    grammars: Grammars
    matcher: Any
    answer_mask: Mask
    phase: str  # "reasoning", "answer", or "open" while the model may still begin to reason
    tail: bytes = b""  # the end of the reasoning so far
    _next: dict[int, "GrammarState"] = field(default_factory=dict, init=False)

    @property
    def mask(self) -> Mask:
        if self.phase == "reasoning":
            return self.grammars.unfinished
        return self.answer_mask | self.grammars.think if self.phase == "open" else self.answer_mask

    @property
    def error(self) -> str:
        """Why the matcher gave up, if it did. It then allows only an end token."""
        return self.matcher.get_error()

    def after(self, token: int) -> "GrammarState":
        if token not in self._next:
            self._next[token] = self._advance(token)
        return self._next[token]

    def _advance(self, token: int) -> "GrammarState":
        data = self.grammars.tokenizer.token_bytes(token)
        if self.phase == "reasoning":
            ended = THINK_END.encode() in self.tail + data
            return replace(
                self, phase="answer" if ended else "reasoning", tail=(self.tail + data)[-8:]
            )
        if self.phase == "open" and data == THINK.encode():
            return replace(self, phase="reasoning")
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token)
        return GrammarState(self.grammars, matcher, self.grammars.mask_of(matcher), "answer")
