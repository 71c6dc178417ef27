"""Keeps a comparison's finished work, so that the same command resumes it."""

import contextlib
import hashlib
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

APPLICATION_ID, VERSION = int.from_bytes(b"smbc"), 1


class Progress:
    """Values by a hash of all that decides them, so none can be taken for another run's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)  # it holds prompts
        with self._explained():
            self._connection = connection = sqlite3.connect(path, 60, isolation_level=None)
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                connection.executescript(
                    f"BEGIN; PRAGMA application_id = {APPLICATION_ID};"
                    f"PRAGMA user_version = {VERSION};"
                    "CREATE TABLE work (key BLOB PRIMARY KEY, value BLOB); COMMIT"
                )
            marks = connection.execute("SELECT * FROM pragma_application_id, pragma_user_version")
            if marks.fetchone() != (APPLICATION_ID, VERSION):
                raise ValueError(f"{path} is not a comparison's progress file of format {VERSION}")

    def __contains__(self, key: bytes) -> bool:
        with self._explained():
            return bool(
                self._connection.execute("SELECT 1 FROM work WHERE key = ?", (key,)).fetchone()
            )

    def __getitem__(self, key: bytes) -> bytes:
        with self._explained():
            found = self._connection.execute("SELECT value FROM work WHERE key = ?", (key,))
            return zlib.decompress(found.fetchone()[0])

    def __setitem__(self, key: bytes, value: bytes) -> None:
        with self._explained():
            self._connection.execute(
                "REPLACE INTO work VALUES (?, ?)", (key, zlib.compress(value, 1))
            )

    def close(self) -> None:
        self._connection.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, zlib.error) as error:
            raise OSError(f"{self.path}: {error}") from None


def key_of(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()
