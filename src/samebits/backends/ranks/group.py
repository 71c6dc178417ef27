"""The engine's line to its ranks: it sends commands, collects replies, and watches for faults.

Every rank gets the commands in one order, so two ranks never wait for each other in turn.
"""

import contextlib
import itertools
import logging
import pickle
import threading
import time
from collections import abc, deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from ...util.errors import EngineError
from ...util.interrupts import HeldInterrupts
from ...util.process import HANG_VARIABLE, hang_seconds
from .launch import Launch
from .layout import Layout

log = logging.getLogger(__name__)

PROGRESS, FAILURE = -1, -2  # the tickets of messages that answer no command
LOOK_SECONDS = 0.25


class Settings(NamedTuple):
    layout: Layout
    threads: int | None
    packs: bool | None


class Command(NamedTuple):
    ranks: abc.Container[int]
    name: str  # a method of `Rank`
    arguments: tuple[Any, ...]
    ticket: int | None = None  # set if the ranks reply


class Group:
    beats = 0  # counts the progress of all groups' ranks, for the watchdog of a worker that loads

    def __init__(self, settings: Settings, launcher: str | None, address: str | None) -> None:
        self.layout, self.patience = settings.layout, hang_seconds()
        self.everyone = range(self.layout.size)
        self.numbers = itertools.count(1)  # for objects and tickets
        self.dropped = deque[int]()  # the objects that the engine no longer refers to
        self._commands = deque[Command]()
        self._replies: dict[tuple[int, int], Future[Any]] = {}  # by ticket and rank
        self._sending, self._ending = threading.Lock(), threading.Lock()
        self._failure: str | None = None
        self._looks = 0  # since the latest progress
        self._launch = Launch(self.layout.size, launcher, address, self.patience)
        self._send(settings)
        for rank in self.everyone:
            threading.Thread(target=self._listen, args=(rank,), daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def tell(self, ranks: abc.Container[int], name: str, *arguments: Any) -> None:
        """Queue a command. If it fails on a rank, the group ends."""
        self._commands.append(Command(ranks, name, arguments))

    def ask(self, ranks: abc.Collection[int], name: str, *arguments: Any) -> list[Future[Any]]:
        """Send a command and all before it. A rank's error goes to its reply."""
        ticket, replies = next(self.numbers), [Future[Any]() for _ in ranks]
        with HeldInterrupts():
            self._replies.update(zip(((ticket, x) for x in ranks), replies, strict=True))
            self._commands.append(Command(ranks, name, arguments, ticket))
        self.flush()
        return replies

    def gather(self, ranks: abc.Collection[int], name: str, *arguments: Any) -> list[Any]:
        return results_of(self.ask(ranks, name, *arguments))

    def flush(self) -> None:
        with self._sending, HeldInterrupts():
            # An object is dropped only after every command that names it has been queued.
            dropped = _take_all(self.dropped)
            commands = _take_all(self._commands)
            self._send([*commands, Command(self.everyone, "drop", (dropped,))])
        self.check()

    def check(self) -> None:
        if self._failure:
            with self._ending:  # wait until no process is left
                raise EngineError(self._failure)

    def close(self) -> None:
        self._end("the engine has been closed", is_clean=not self._replies)

    def _send(self, message: Any) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for link in self._launch.links:
            with contextlib.suppress(OSError):  # its listener reports that
                link.connection.send_bytes(pickled)

    def _listen(self, rank: int) -> None:
        link, cause = self._launch.links[rank], "has ended"
        with contextlib.suppress(EOFError, OSError):
            while (message := link.connection.recv())[0] != FAILURE:
                self._looks = 0
                Group.beats += 1
                if reply := self._replies.pop((message[0], rank), None):
                    is_error = isinstance(message[1], Exception)
                    (reply.set_exception if is_error else reply.set_result)(message[1])
                del message, reply
            cause = f"has failed: {message[1]}"
        self._end(f"rank {rank} of {self.layout.size} {cause}")

    def _watch(self) -> None:
        """End the group if no rank makes progress while the engine waits.

        Looks are counted in place of seconds, so a suspended machine misses only one.
        """
        while not self._failure:
            time.sleep(LOOK_SECONDS)
            self._looks = self._looks + 1 if self._replies or self._sending.locked() else 0
            if 0 < self.patience < self._looks * LOOK_SECONDS:
                self._end(
                    f"the ranks have made no progress for {self.patience:g} s ({HANG_VARIABLE})"
                )

    def _end(self, failure: str, is_clean: bool = False) -> None:
        with self._ending:
            if self._failure:
                return
            self._failure = failure
            self._launch.end(is_clean)
            for key in list(self._replies):
                if reply := self._replies.pop(key, None):
                    reply.set_exception(EngineError(failure))


class Handle:
    """The number of an object that ranks hold for as long as this lives."""

    def __init__(self, group: Group) -> None:
        self.group, self.number = group, next(group.numbers)

    def __del__(self) -> None:
        self.group.dropped.append(self.number)


def results_of(replies: Iterable[Future[Any]]) -> list[Any]:
    return [reply.result() for reply in replies]


def _take_all(queue: deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]
