"""A bounded folder of entries, which any number of processes share.

An entry is a file: a checksum of its name and contents, and then the contents. Its name says what
it holds, so reading needs no lock and no index, and anything damaged is a miss. The index only
orders eviction, and is made again from the files whenever it is lost.
"""

import contextlib
import os
import re
import sqlite3
import time
from collections import abc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

VERSION = 1  # each format version has its own folder
NAME = re.compile("[0-9a-f]{64}")
CHECKSUM_BYTES = 16
# Triggers keep the total, so a write costs the same however many entries there are.
SCHEMA = """
    CREATE TABLE IF NOT EXISTS entries (name TEXT PRIMARY KEY, bytes INTEGER, used INTEGER);
    CREATE INDEX IF NOT EXISTS by_use ON entries (used, bytes);
    CREATE TABLE IF NOT EXISTS total (bytes INTEGER);
    CREATE TRIGGER IF NOT EXISTS added BEFORE INSERT ON entries BEGIN
        UPDATE total SET bytes = bytes + NEW.bytes
            - (SELECT TOTAL(bytes) FROM entries WHERE name = NEW.name);
    END;
    CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
        UPDATE total SET bytes = bytes - OLD.bytes;
    END;
"""
LOCK_SECONDS = 10


class Directory:
    """The folder and its index.

    Any thread may read, but only one thread may `tidy`, `write` or `touch`.
    """

    def __init__(self, path: str, capacity: int) -> None:
        self.folder, self._capacity = Path(path).expanduser() / f"samebits-kv-{VERSION}", capacity
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if self.folder.stat().st_uid != os.getuid():
                raise ValueError(f"kv_cache_dir cannot be used: {self.folder} is another user's")
            self.folder.chmod(0o700)
        except OSError as error:
            raise ValueError(f"kv_cache_dir cannot be used: {path}: {error.strerror}") from None
        self._index = self.folder / "index.sqlite"
        self.bytes = 0  # the size of all entries, as last seen

    def has(self, name: str) -> bool:
        return os.access(f"{self.folder}/{name}", os.F_OK)

    def read(self, name: str, into: memoryview) -> bool:
        """Read an entry into a buffer, and return whether that worked.

        A damaged entry is removed, so that it will be written again.
        """
        try:
            with open(self.folder / name, "rb", buffering=0) as file:
                checksum = file.read(CHECKSUM_BYTES)
                if file.readinto(into) == into.nbytes and checksum == _checksum(name, into):
                    return True
            os.unlink(self.folder / name)
        except OSError:
            pass
        return False

    def write(self, entries: abc.Mapping[str, memoryview]) -> None:
        """Write entries. They are indexed first, so a killed writer leaves no uncounted files."""
        sizes = {name: CHECKSUM_BYTES + data.nbytes for name, data in entries.items()}
        with self._transaction() as index:
            rows = [
                (name, size, time.time_ns() - nth) for nth, (name, size) in enumerate(sizes.items())
            ]
            index.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)
            self._evict(index)
        # Files are written under the lock, or another process could evict an entry before its file
        # exists.
        with self._transaction() as index:
            for name, data in entries.items():
                if index.execute("SELECT 1 FROM entries WHERE name = ?", [name]).fetchone():
                    self._write_file(name, data)

    def touch(self, names: abc.Sequence[str]) -> None:
        """Mark entries as used.

        The first name becomes the most recent, since a prefix is useless without its start.
        """
        now = time.time_ns()
        with self._transaction() as index:
            rows = ((now - nth, name) for nth, name in enumerate(names))
            index.executemany("UPDATE entries SET used = ? WHERE name = ?", rows)

    def tidy(self) -> None:
        """Make the index agree with the files."""
        with self._transaction() as index:
            known = {name for (name,) in index.execute("SELECT name FROM entries")}
            found = set(filter(NAME.fullmatch, os.listdir(self.folder)))
            index.executemany("DELETE FROM entries WHERE name = ?", zip(known - found))
            for name in found - known:
                with contextlib.suppress(FileNotFoundError):
                    status = (self.folder / name).stat()
                    row = (name, status.st_size, status.st_mtime_ns)
                    index.execute("INSERT INTO entries VALUES (?, ?, ?)", row)
            index.execute("DELETE FROM total")  # the total is then recounted
            self._evict(index)

    def rebuild_index(self) -> None:
        for path in self.folder.glob("index.sqlite*"):
            path.unlink(missing_ok=True)
        self.tidy()

    def _evict(self, index: sqlite3.Connection) -> None:
        if not index.execute("SELECT 1 FROM total").fetchone():
            index.execute("INSERT INTO total SELECT TOTAL(bytes) FROM entries")
        [total] = _sized_row(index, "SELECT bytes FROM total")
        while total > self._capacity:
            name, size = _sized_row(index, "SELECT name, bytes FROM entries ORDER BY used")
            if NAME.fullmatch(str(name)):  # a damaged index could name anything
                (self.folder / name).unlink(missing_ok=True)
            if not index.execute("DELETE FROM entries WHERE name = ?", [name]).rowcount:
                raise sqlite3.DatabaseError("the index contradicts itself")
            total -= size
        self.bytes = int(total)

    def _write_file(self, name: str, data: memoryview) -> None:
        """Write an entry under a temporary name, and rename it when whole.

        The index's lock guards that name.
        """
        unfinished = self.folder / "unfinished"
        try:
            with open(unfinished, "wb", opener=_privately) as file:
                file.write(_checksum(name, data))
                file.write(data)
            unfinished.replace(self.folder / name)
        finally:
            unfinished.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction on a new connection, so that an index rebuilt by another process is
        found.
        """
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not self._index.exists():  # closing a file would drop this process's locks on it
            self._index.touch(0o600)
        with contextlib.closing(sqlite3.connect(self._index, LOCK_SECONDS)) as index:
            index.executescript(f"PRAGMA synchronous = OFF; {SCHEMA} BEGIN IMMEDIATE;")
            with index:
                yield index


def _sized_row(index: sqlite3.Connection, query: str) -> tuple[Any, ...]:
    """The query's first row, which must exist and end in a count of bytes."""
    row = index.execute(query).fetchone()
    if not row or not isinstance(row[-1], int | float):
        raise sqlite3.DatabaseError("the index contradicts itself")
    return row


def _checksum(name: str, data: memoryview) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    digest.update(data)
    return digest.digest()


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
