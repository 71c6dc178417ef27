"""Compiles constraints for one model, each only after it has passed a trial in the sandbox."""

import functools
import logging
import pickle
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import llguidance

from ...text.tokenizer import Tokenizer
from ...util.errors import RequestError
from .grammar import CompiledGrammar, Vocabulary
from .rules import Constraint
from .sandbox import MEMORY_BYTES, Cancelled, Sandbox, TooCostly, Trial, start_matcher

log = logging.getLogger(__name__)

CACHED = 32


class _Lane(NamedTuple):
    cpu_seconds: float
    slots: threading.Semaphore


# A costly grammar soon moves to the second lane, and keeps only others like it waiting.
LANES = [_Lane(0.15, threading.Semaphore(2)), _Lane(1.5, threading.Semaphore(2))]
SANDBOX = Sandbox()


@dataclass(frozen=True)
class _Order:
    """Only the constraint is the cache's key."""

    constraint: bytes
    cpu_seconds: float = field(compare=False)
    cancelled: threading.Event = field(compare=False)


class GrammarCompiler:
    """Any thread may use it. Compiling releases the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_ids: Collection[int]) -> None:
        self._vocabulary = Vocabulary(tokenizer, vocab, eos_ids)
        self._eos_ids = sorted(token for token in eos_ids if token < vocab)
        self._compile = functools.lru_cache(CACHED)(self._compile_afresh)
        self._trie: Any = None
        self._special_tokens: list[bytes] = []
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Start the sandbox and index the vocabulary, which takes a second or so, once."""
        tokenizer = self._vocabulary.tokenizer
        if not tokenizer.present or not self._eos_ids:
            raise RequestError("structured output needs a tokenizer.json and an end token")
        SANDBOX.start()
        with self._lock:
            if self._trie is None:
                size = max(self._vocabulary.size, tokenizer.size)
                self._trie = llguidance.LLTokenizer(tokenizer.source, size, self._eos_ids)
                special = filter(self._trie.is_special_token, range(size))
                self._special_tokens = list(map(tokenizer.token_bytes, special))

    def compile(
        self, constraint: Constraint, cancelled: threading.Event | None = None
    ) -> CompiledGrammar:
        """Raises `Cancelled` soon after `cancelled` is set."""
        self.prepare()
        cancelled = cancelled or threading.Event()
        try:
            pickled = pickle.dumps(constraint)
        except RecursionError:
            raise RequestError("the output constraint is nested too deeply") from None
        for lane in LANES:
            with lane.slots:
                if cancelled.is_set():
                    raise Cancelled
                try:
                    return self._compile(_Order(pickled, lane.cpu_seconds, cancelled))
                except TooCostly:
                    continue
        raise RequestError(
            "the output constraint is too complex: compiling it went past the limits of "
            f"{LANES[-1].cpu_seconds} s of CPU time, {MEMORY_BYTES >> 20} MiB or the stack's depth"
        )

    def _compile_afresh(self, order: _Order) -> CompiledGrammar:
        trial = Trial(
            constraint=order.constraint,
            vocab=self._trie.vocab_size,
            special_tokens=self._special_tokens,
            cpu_seconds=order.cpu_seconds,
        )
        grammar = SANDBOX.run(trial, order.cancelled)
        if grammar.unenforced:
            _report("; ".join(grammar.unenforced)[:2000])
        matcher, mask = start_matcher(self._trie, grammar)
        return CompiledGrammar(self._vocabulary, matcher, self._vocabulary.read_mask(mask))


@functools.lru_cache(256)
def _report(unenforced: str) -> None:
    """Once, however often the same tools are sent."""
    log.warning("Not enforced, as the tools are not strict: %s", unenforced)
