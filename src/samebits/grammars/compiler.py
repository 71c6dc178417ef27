"""Compiles constraints for one model, in its sandbox."""

import contextlib
import functools
import logging
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..text.tokenizer import Tokenizer
from ..util.errors import RequestError
from .limits import COMPILE_SECONDS, MEMORY_BYTES
from .masks import Mask, to_mask
from .matchers import START, Compile, NextMask
from .rules import Constraint
from .sandbox import Cancelled, GrammarProcess, Matcher, Sandbox, TooCostly

log = logging.getLogger(__name__)

CACHED = 32  # how many grammars keep their first mask
IDLE_PROCESSES = 16  # how many grammar processes are kept for later requests
SLOW_SECONDS = 0.005  # CPU time for one token, above which a grammar counts as slow
MEMORY = 0.9  # the weight of earlier tokens in a grammar's time estimate


class _Lane(NamedTuple):
    cpu_seconds: float
    slots: threading.Semaphore


# A costly grammar soon moves to the second lane, where it delays only other costly grammars.
LANES = [_Lane(0.15, threading.Semaphore(2)), _Lane(COMPILE_SECONDS, threading.Semaphore(2))]
_shared_sandbox = functools.lru_cache(2)(Sandbox)


@dataclass(frozen=True)
class _Order:
    """A request to compile. Equal orders are compiled only once."""

    constraint: bytes
    kept_stops: frozenset[int]
    cpu_seconds: float = field(compare=False)
    cancelled: threading.Event = field(compare=False)


class GrammarCompiler:
    """Compiles and caches one model's grammars. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_ids: Collection[int]) -> None:
        self.tokenizer, self._size = tokenizer, max(vocab, tokenizer.size)
        self.eos, self._everything = to_mask(eos_ids, vocab), to_mask(range(vocab), vocab)
        self.unfinished = self._everything & ~self.eos
        self._vocab = vocab
        self._eos_ids = tuple(sorted(token for token in eos_ids if token < vocab))
        self._compile = functools.lru_cache(CACHED)(self._compile_afresh)
        self._latest: deque[GrammarProcess] = deque(maxlen=IDLE_PROCESSES)

    def sandbox(self) -> Sandbox:
        if not self.tokenizer.present or not self._eos_ids:
            raise RequestError("structured output needs a tokenizer.json and an end token")
        return _shared_sandbox(self.tokenizer.source, self._size, self._eos_ids)

    def compile(
        self,
        constraint: Constraint,
        kept_stops: frozenset[int],
        cancelled: threading.Event | None = None,
    ) -> "CompiledGrammar":
        """Compile a constraint. Raises `Cancelled` soon after `cancelled` is set."""
        cancelled = cancelled or threading.Event()
        try:
            pickled = pickle.dumps(constraint)
        except RecursionError:
            raise RequestError("the output constraint is nested too deeply") from None
        for lane in LANES:
            with lane.slots, contextlib.suppress(TooCostly):
                if cancelled.is_set():
                    raise Cancelled
                return self._compile(_Order(pickled, kept_stops, lane.cpu_seconds, cancelled))
        raise RequestError(
            "the output constraint is too complex: compiling it went past the limits of "
            f"{COMPILE_SECONDS} s of CPU time, {MEMORY_BYTES >> 20} MiB or the stack's depth"
        )

    def start_process(self, order: Compile, cancelled: threading.Event) -> GrammarProcess:
        process = GrammarProcess(self.sandbox(), order, cancelled)
        self._latest.append(process)
        return process

    def mask_of(self, tag: str) -> Mask:
        return to_mask(self.tokenizer.ids_of(tag), self._vocab)

    def read_mask(self, next_mask: NextMask) -> Mask:
        return np.frombuffer(next_mask.mask, np.int32, len(self.eos)) & self._everything

    def close(self) -> None:
        self._latest.clear()

    def _compile_afresh(self, order: _Order) -> "CompiledGrammar":
        message = Compile(order.constraint, order.kept_stops, order.cpu_seconds)
        process = self.start_process(message, order.cancelled)
        if process.unenforced:
            _report("; ".join(process.unenforced)[:2000])
        # A grammar that compiled once must compile again, however slow the machine is then.
        return CompiledGrammar(self, message._replace(cpu_seconds=10 * COMPILE_SECONDS), process)


class CompiledGrammar:
    """A grammar that has compiled.

    It holds a process only while outputs follow it, so any number of requests may wait.
    """

    def __init__(self, compiler: GrammarCompiler, order: Compile, process: GrammarProcess) -> None:
        self.compiler, self._order = compiler, order
        self.first_mask: NextMask = process.next_mask
        self._process = weakref.ref(process)
        self._seconds = 0.0  # the recent CPU time for one token
        self._lock = threading.Lock()

    @property
    def is_quick(self) -> bool:
        """Whether a step can afford to wait for its masks."""
        process = self._process()
        return process is not None and process.alive and self._seconds < SLOW_SECONDS

    def advance(self, matcher: Matcher | None, token: int) -> tuple[Matcher, NextMask]:
        """Advance a matcher by a token, or start a matcher if given None. May raise `TooCostly`."""
        if matcher:
            following, next_mask = matcher.process.advance(matcher.number, token)
        else:
            following, next_mask = self._running_process().advance(START, token)
        self._seconds = MEMORY * self._seconds + (1 - MEMORY) * next_mask.cpu_seconds
        return following, next_mask

    def _running_process(self) -> GrammarProcess:
        with self._lock:
            process = self._process()
            if process is None or not process.alive:
                process = self.compiler.start_process(self._order, threading.Event())
                self._process = weakref.ref(process)
            return process


@functools.lru_cache(256)
def _report(unenforced: str) -> None:
    """Log a constraint's unenforced keywords, once however often the same tools are sent."""
    log.warning("Not enforced in an output constraint: %s", unenforced)
