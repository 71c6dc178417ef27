"""The engine's side of the processes in which grammars run.

llguidance can overflow the stack or take gigabytes, in a compile or at any later token. In its own
process that harms no other request.
"""

import itertools
import os
import socket
import subprocess
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any

from ..util.errors import EngineError, RequestError
from ..util.process import start_python
from . import matchers
from .matchers import START, Advance, Compile, NextMask


class TooCostly(Exception):
    """A grammar's process has run out of time, memory or stack."""


class Cancelled(Exception):
    """The request that wanted a grammar has ended during its compile."""


class Sandbox:
    """Starts grammar processes for one vocabulary.

    Any thread may use it, and its processes end with it.
    """

    def __init__(self, tokenizer_json: str, size: int, eos_ids: tuple[int, ...]) -> None:
        self._vocabulary = tokenizer_json, size, list(eos_ids)
        self._forker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._lock = threading.Lock()

    def prepare(self) -> socket.socket:
        """Index the vocabulary, which takes a second or so, once."""
        with self._lock:
            if self._forker is None or self._forker[0].poll() is not None:
                self._forker = self._start_forker()
            return self._forker[1]

    def connect(self) -> Connection:
        """Start a grammar process, and return the connection to it."""
        try:
            ours, theirs = Pipe()
            with theirs:
                socket.send_fds(self.prepare(), [b"."], [theirs.fileno()])
            ours.recv()  # from here on, a crash is the grammar's fault
        except (EOFError, OSError) as error:
            raise EngineError(f"cannot start a process for the grammar: {error!r}") from None
        return ours

    def _start_forker(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = Pipe()
        with ours, theirs:
            process = start_python(
                f"from {matchers.__name__} import main; main()",
                stdin=theirs.fileno(),
                start_new_session=True,  # so that Ctrl-C does not reach it
            )
            theirs.close()
            ours.send(self._vocabulary)
            if problem := ours.recv():
                process.wait()
                raise RequestError(f"grammars cannot use this tokenizer: {problem}")
            return process, socket.socket(fileno=os.dup(ours.fileno()))


class GrammarProcess:
    """One grammar's process, which ends when nothing refers to it."""

    def __init__(self, sandbox: Sandbox, order: Compile, cancelled: threading.Event) -> None:
        self.alive, self.unused = True, list[int]()
        self._connection = sandbox.connect()
        self._numbers = itertools.count(START + 1)
        self._lock = threading.Lock()
        answer = self._ask(order, cancelled)
        if isinstance(answer, str):
            raise RequestError(answer)
        self.next_mask, self.unenforced = answer

    def advance(self, source: int, token: int) -> tuple["Matcher", NextMask]:
        with self._lock:
            target = next(self._numbers)
            unused = [self.unused.pop() for _ in range(len(self.unused))]
            next_mask = self._ask(Advance(source, token, target, unused))
        return Matcher(self, target), next_mask

    def _ask(self, message: Compile | Advance, cancelled: threading.Event | None = None) -> Any:
        try:
            self._connection.send(message)
            while cancelled and not self._connection.poll(0.02):
                if cancelled.is_set():
                    raise Cancelled
            return self._connection.recv()
        except BaseException as error:  # even after Ctrl-C, the next reply would be stale
            self.alive = False
            self._connection.close()
            if isinstance(error, EOFError | OSError):
                raise TooCostly from None
            raise


class Matcher:
    """A handle to a matcher in a grammar's process. The matcher lives as long as the handle."""

    def __init__(self, process: GrammarProcess, number: int) -> None:
        self.process, self.number = process, number

    def __del__(self) -> None:
        self.process.unused.append(self.number)
