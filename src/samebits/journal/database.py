"""The SQLite file of a record: its tables, its version and its transactions."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

FILE_NAME = "record.sqlite"
APPLICATION_ID, VERSION = int.from_bytes(b"smbt"), 1
BUSY_SECONDS = 10  # how long a writer waits for another

# A `content` or `setup` column holds the digest of a value in `chunks`.
SCHEMA = """
CREATE TABLE chunks (digest BLOB UNIQUE, height INTEGER, users INTEGER, data BLOB);
CREATE TABLE episodes (
    id TEXT PRIMARY KEY, session TEXT, model TEXT, title TEXT, started REAL, updated REAL,
    steps INTEGER DEFAULT 0, branches INTEGER DEFAULT 1,
    forked_from TEXT, forked_at INTEGER, noise TEXT
);
CREATE INDEX episodes_by_time ON episodes (updated);
CREATE INDEX episodes_by_session ON episodes (session) WHERE session IS NOT NULL;
CREATE INDEX forks ON episodes (forked_from) WHERE forked_from IS NOT NULL;
CREATE TABLE steps (
    id INTEGER PRIMARY KEY, episode TEXT REFERENCES episodes, number INTEGER, parent INTEGER,
    depth INTEGER, response_id TEXT, conversation_id TEXT, setup BLOB, content BLOB,
    UNIQUE (episode, number)
);
CREATE INDEX steps_by_parent ON steps (episode, parent);
CREATE INDEX steps_by_response ON steps (response_id);
CREATE TABLE texts (step INTEGER PRIMARY KEY REFERENCES steps ON DELETE CASCADE, text TEXT);
CREATE TABLE ends (
    anchor BLOB, length INTEGER, digest BLOB, step INTEGER REFERENCES steps ON DELETE CASCADE,
    repeats INTEGER, PRIMARY KEY (anchor, length, digest, step)
) WITHOUT ROWID;
CREATE INDEX ends_by_step ON ends (step);
CREATE TABLE events (time REAL, kind TEXT, details TEXT);
CREATE INDEX events_by_time ON events (time);
CREATE TABLE stored (
    id TEXT, kind TEXT, owner TEXT, used REAL, content BLOB, PRIMARY KEY (id, kind, owner)
) WITHOUT ROWID;
CREATE INDEX stored_by_owner ON stored (owner);
CREATE INDEX stored_by_time ON stored (used);
"""


class RecordError(OSError):
    """The record cannot be read or written."""


class Database:
    """One connection, which threads take turns to use. Other processes may read and write too."""

    def __init__(self, address: str, name: str, max_bytes: int | None = None) -> None:
        self.name, self.max_bytes, self._lock = name, max_bytes, threading.RLock()
        with self._explained():
            self._connection = sqlite3.connect(
                address, BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
            self._connection.row_factory = sqlite3.Row
            # A commit survives the end of the process. Deleted text is overwritten.
            self._connection.executescript(
                "PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
                "PRAGMA journal_size_limit = 4194304"
            )

    @classmethod
    def create(cls, folder: str, max_bytes: int) -> Self:
        """Open a folder's record for recording, and make it if there is none."""
        path = Path(folder).expanduser().absolute() / FILE_NAME
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
            path.chmod(0o600)  # SQLite gives its other files the same mode
        except OSError as error:
            raise RecordError(f"cannot record in {folder}: {error.strerror}") from None
        return cls(path.as_uri(), str(path), max_bytes)._prepared()

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """Open a record that exists, by its folder or its file."""
        path = Path(folder).expanduser().absolute()
        path = path / FILE_NAME if path.is_dir() else path
        if not path.is_file():
            raise RecordError(f"{folder} holds no record; `serve --record {folder}` makes one")
        is_frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
        database = cls(f"{path.as_uri()}?{'immutable=1' if is_frozen else 'mode=rw'}", str(path))
        database._check_version()
        return database

    @classmethod
    def in_memory(cls, max_bytes: int) -> Self:
        return cls(":memory:", "memory", max_bytes)._prepared()

    def reading(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN")

    def writing(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN IMMEDIATE")

    def shrink(self) -> None:
        """Give the pages of what was deleted back to the file system."""
        with self._lock, self._explained():
            self._connection.executescript(
                "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)"
            )

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _prepared(self) -> Self:
        with self._explained():
            if not self._connection.execute("PRAGMA page_count").fetchone()[0]:
                self._connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        with self.writing() as connection:
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}"
                for statement in (SCHEMA + marks).split(";"):
                    connection.execute(statement)
        self._check_version()
        with self._explained():
            self._connection.execute("PRAGMA journal_mode = WAL")
        return self

    def _check_version(self) -> None:
        with self.reading() as connection:
            query = "SELECT * FROM pragma_application_id, pragma_user_version"
            application, version = connection.execute(query).fetchone()
        if application != APPLICATION_ID:
            raise RecordError(f"{self.name} is not a samebits record")
        if version != VERSION:
            raise RecordError(
                f"{self.name} has record format {version}, and this release reads format "
                f"{VERSION}; upgrade samebits"
            )

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), self._connection:
            self._connection.execute(begin)
            yield self._connection

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise RecordError(f"{self.name}: {error}") from None


def storable(text: str) -> str:
    """A text that SQLite takes and searches whole: it has no lone surrogate and no NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
