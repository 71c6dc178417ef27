"""The code that runs in the sandbox: llguidance's matchers, in one process for each grammar.

One process indexes the vocabulary, and forks the others. `multiprocessing`'s fork server is not
used, since its children would import the user's script again.
"""

import contextlib
import os
import pickle
import resource
import select
import signal
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import llguidance

from .limits import LIMITS, MEMORY_BYTES, MEMORY_BYTES_A_MATCHER, STACK_BYTES, TOKEN_SECONDS
from .rules import write_grammar

START = 0  # the number of the matcher that has seen no token


class Compile(NamedTuple):
    constraint: bytes  # pickled
    kept_stops: frozenset[int]  # stop tokens that will be part of the text
    cpu_seconds: float


class Advance(NamedTuple):
    """A message that copies a matcher, and gives the copy a token."""

    source: int
    token: int
    target: int
    unused: list[int]  # matchers to forget


class NextMask(NamedTuple):
    """The tokens that may come next. A matcher that has failed allows only an end token."""

    mask: bytes
    error: str = ""
    completing: frozenset[int] = frozenset()  # the kept stops after which the output may end
    cpu_seconds: float = 0.0


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the children
    engine = Connection(sys.stdin.fileno())
    try:
        tokenizer = llguidance.LLTokenizer(*engine.recv())
    except ValueError as error:
        return engine.send(str(error))
    engine.send(None)
    requests = socket.socket(fileno=os.dup(engine.fileno()))
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    engine.close()
                    requests.close()
                    _be_child(connection, tokenizer)
                finally:
                    os._exit(0)


def _be_child(connection: Connection, tokenizer: Any) -> None:
    """Serve one grammar.

    The process ends when the engine closes the connection, even during a compile.
    """
    # The engine reports crashes itself.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def serve() -> None:
        try:
            Matchers(connection, tokenizer).serve()
        finally:
            os._exit(0)

    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve).start()
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    hang_up.poll()


class Matchers:
    def __init__(self, connection: Connection, tokenizer: Any) -> None:
        self._connection, self._tokenizer = connection, tokenizer
        self._matchers: dict[int, Any] = {}
        self._inherited_bytes = None
        with contextlib.suppress(OSError):  # only Linux has this file, and enforces the limit
            pages = int(Path("/proc/self/statm").read_text().split()[5])
            self._inherited_bytes = pages * resource.getpagesize()
            Path("/proc/self/oom_score_adj").write_text("1000")  # be killed before the engine is

    def serve(self) -> None:
        self._connection.send(None)
        order: Compile = self._connection.recv()
        self._allow(order.cpu_seconds)
        try:
            grammar = write_grammar(pickle.loads(order.constraint))
        except ValueError as error:
            return self._connection.send(str(error))
        matcher = llguidance.LLMatcher(self._tokenizer, grammar.lark, log_level=0, limits=LIMITS)
        self._matchers[START] = matcher
        next_mask = self._next_mask(matcher, order.kept_stops)
        if problem := next_mask.error or "; ".join(matcher.get_grammar_warnings())[:500]:
            return self._connection.send(f"the output constraint cannot be enforced: {problem}")
        self._connection.send((next_mask, grammar.unenforced))
        while True:
            self._connection.send(self._advance(self._connection.recv(), order.kept_stops))

    def _advance(self, step: Advance, kept_stops: frozenset[int]) -> NextMask:
        for number in step.unused:
            del self._matchers[number]
        self._allow(TOKEN_SECONDS)
        began = time.thread_time()
        matcher = self._matchers[step.target] = self._matchers[step.source].deep_copy()
        matcher.consume_token(step.token)
        next_mask = self._next_mask(matcher, kept_stops)
        return next_mask._replace(cpu_seconds=time.thread_time() - began)

    def _next_mask(self, matcher: Any, kept_stops: frozenset[int]) -> NextMask:
        mask, end = matcher.compute_bitmask(), self._tokenizer.eos_token
        if error := matcher.get_error():
            return NextMask(mask, _in_plain_words(error))
        completing = (x for x in kept_stops if matcher.validate_tokens([x, end]) == 2)
        return NextMask(mask, completing=frozenset(completing))

    def _allow(self, cpu_seconds: float) -> None:
        """Set the CPU time and memory that the next task may use.

        Passing either limit ends the process.
        """
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        if self._inherited_bytes:
            allowance = MEMORY_BYTES + MEMORY_BYTES_A_MATCHER * len(self._matchers)
            hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            with contextlib.suppress(ValueError):  # the hard limit is lower still
                resource.setrlimit(resource.RLIMIT_DATA, (self._inherited_bytes + allowance, hard))


def _in_plain_words(error: str) -> str:
    if "too many" in error.lower() or "fuel" in error:
        return "it is too complex, with too many ways to match the same text"
    return error.removesuffix("<non-verbose/>").strip()[:500]
