"""Fetches grammar masks between steps. Only the sequence whose mask is late has to wait."""

import contextlib
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from ..scheduling.sequence import Sequence
from .compiler import CompiledGrammar
from .cursor import GrammarCursor

THREADS = 8
PATIENCE = 0.03  # seconds that a step waits for masks


class MaskPrefetcher:
    """Fetches masks on a thread pool.

    Grammars take turns, so one with many choices cannot crowd out the rest.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "masks")
        # Each queue's first cursor is being served.
        self._queues: dict[CompiledGrammar, deque[GrammarCursor]] = {}
        self._fresh: set[CompiledGrammar] = set()  # grammars whose queue began since the last wait
        self._changed = threading.Condition()

    def add(self, cursor: GrammarCursor) -> None:
        with self._changed:
            if cursor.grammar not in self._queues:
                self._queues[cursor.grammar] = deque()
                self._fresh.add(cursor.grammar)
                self._threads.submit(self._take_turn, cursor.grammar)
            self._queues[cursor.grammar].append(cursor)

    def wait(self, sequences: int) -> set[Sequence]:
        """Wait briefly, and return the sequences whose masks are late.

        `sequences` is how many could run.
        """

        def worth_going_on() -> bool:
            late = sum(map(len, self._queues.values()))
            return self._fresh.isdisjoint(self._queues) and (not late or late < sequences)

        with self._changed:
            self._changed.wait_for(worth_going_on, PATIENCE)
            self._fresh.clear()
            return {cursor.seq for queue in self._queues.values() for cursor in queue}

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _take_turn(self, grammar: CompiledGrammar) -> None:
        with self._changed:
            queue = self._queues[grammar]
            cursor = queue[0]
        with contextlib.suppress(Exception):  # the step that needs this mask meets the error again
            cursor.catch_up()
        with self._changed:
            queue.popleft()
            if queue:
                self._threads.submit(self._take_turn, grammar)
            else:
                del self._queues[grammar]
                self._changed.notify()
