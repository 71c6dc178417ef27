"""Writes to a `Directory` on a background thread. A failed write never stops a step."""

import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ..backends.specs import Array
from .directory import Directory

log = logging.getLogger(__name__)

MAX_PENDING_BYTES = 1 << 30  # a disk that falls further behind misses some entries
WARN_EVERY = 600.0  # seconds
# SQLite's message about a damaged schema quotes the damaged bytes, which may not be UTF-8.
DAMAGE = (sqlite3.DatabaseError, UnicodeDecodeError)
PASSING_ERRORS = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL)


class Writer:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._thread = ThreadPoolExecutor(1, "samebits-disk")  # Python joins it at exit
        self._pending: dict[str, int] = {}  # each pending entry's size in bytes
        self._warned: float | None = None
        self._thread.submit(self._try, directory.tidy)

    def wants(self, name: str) -> bool:
        if name in self._pending or self._directory.has(name):
            return False
        return sum(list(self._pending.values())) < MAX_PENDING_BYTES

    def write(self, entries: dict[str, Array]) -> None:
        self._pending |= {name: values.nbytes for name, values in entries.items()}
        self._thread.submit(self._write, entries)

    def touch(self, names: Callable[[], list[str]]) -> None:
        self._thread.submit(self._try, lambda: self._directory.touch(names()))

    def flush(self) -> None:
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, entries: dict[str, Array]) -> None:
        contents = {name: values.ravel().view("u1").data for name, values in entries.items()}
        self._try(lambda: self._directory.write(contents))
        for name in entries:
            del self._pending[name]

    def _try(self, change: Callable[[], None]) -> None:
        try:
            try:
                change()
            except DAMAGE as error:
                if getattr(error, "sqlite_errorcode", 0) in PASSING_ERRORS:
                    raise
                self._directory.rebuild_index()  # the index is damaged
                change()
        except (OSError, sqlite3.Error) as error:
            if self._warned is None or time.monotonic() - self._warned > WARN_EVERY:
                log.warning("Cannot write to kv_cache_dir (%s); answers are not affected", error)
                self._warned = time.monotonic()
