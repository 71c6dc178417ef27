"""Tries each new grammar in a process of its own, where a crash or a blow-up harms nobody.

One small process forks a child for each trial. It is not `multiprocessing`'s fork server, whose
children would import the user's script again.
"""

import contextlib
import os
import pickle
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

import llguidance

from ...util.errors import EngineError, RequestError
from .rules import LIMITS, Grammar, write_grammar

MEMORY_BYTES = 512 << 20
STACK_BYTES = 2 << 20  # a quarter of what the engine's threads have
COPIES = 16  # that must fit in that memory, since each choice will hold its own
WALK = 64  # bytes of output that are tried, since a matcher builds itself as it goes


class TooCostly(Exception):
    """The trial ran out of time, memory or stack."""


class Cancelled(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Trial:
    constraint: bytes  # pickled
    vocab: int
    special_tokens: list[bytes]  # which a grammar may name
    cpu_seconds: float


class Sandbox:
    """Any thread may use it. Its process starts on first use, and ends with this one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._forker: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> socket.socket:
        with self._lock:
            if self._forker is None or self._forker[0].poll() is not None:
                ours, theirs = socket.socketpair()
                environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__],
                        stdin=theirs,
                        env=os.environ | environment,
                        start_new_session=True,  # Ctrl-C is not meant for it
                    )
                self._forker = process, ours
            return self._forker[1]

    def run(self, trial: Trial, cancelled: threading.Event) -> Grammar:
        """Raises `RequestError` for a constraint that cannot be enforced at any cost."""
        ours, theirs = Pipe()
        with ours:  # the child ends when this closes
            try:
                with theirs:
                    socket.send_fds(self.start(), [b"."], [theirs.fileno()])
                ours.recv()  # from here on, a death is the grammar's doing
                ours.send(trial)
            except (EOFError, OSError) as error:
                raise EngineError(f"the process that tries grammars failed: {error!r}") from None
            while not ours.poll(0.02):
                if cancelled.is_set():
                    raise Cancelled
            try:
                verdict = ours.recv()
            except EOFError:
                raise TooCostly from None
        if isinstance(verdict, str):
            raise RequestError(verdict)
        return verdict


def start_matcher(tokenizer: Any, grammar: Grammar) -> tuple[Any, bytes]:
    """A matcher at the start of its grammar, and its first mask."""
    matcher = llguidance.LLMatcher(tokenizer, grammar.lark, log_level=0, limits=LIMITS)
    mask = matcher.compute_bitmask()
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise RequestError(f"the output constraint cannot be enforced: {problem[:500].strip()}")
    return matcher, mask


def _fork_trials() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for them
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _be_child(connection)
                finally:
                    os._exit(0)


def _be_child(connection: Connection) -> None:
    connection.send(None)
    trial = connection.recv()
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_BytesOnly(trial)), slices=[])
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash is no news
    for kind, most in {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: MEMORY_BYTES}.items():
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(kind, (most, most))
    signal.setitimer(signal.ITIMER_PROF, trial.cpu_seconds)  # its signal ends the process

    def judge() -> None:
        try:
            connection.send(_try(pickle.loads(trial.constraint), tokenizer))
        except ValueError as error:
            connection.send(str(error))
        finally:
            os._exit(0)

    threading.stack_size(STACK_BYTES)
    threading.Thread(target=judge).start()
    connection.poll(None)


def _try(constraint: Any, tokenizer: Any) -> Grammar:
    grammar = write_grammar(constraint)
    matcher, mask = start_matcher(tokenizer, grammar)
    copies = [matcher.deep_copy() for _ in range(COPIES)]
    matcher, chance = copies.pop(), random.Random(0)
    for _ in range(WALK):
        allowed = [byte for byte in range(256) if mask[byte // 8] >> byte % 8 & 1]
        if not allowed or not matcher.consume_token(chance.choice(allowed)):
            break
        mask = matcher.compute_bitmask()
    return grammar


class _BytesOnly:
    """Stands in for a vocabulary, which would take a second to index, with only its special
    tokens and its size.
    """

    bos_token_id, eos_token_id = None, 256

    def __init__(self, trial: Trial) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>", *trial.special_tokens]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * (trial.vocab - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


if __name__ == "__main__":
    _fork_trials()
