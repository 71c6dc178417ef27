"""What clients ask a server to keep: responses, their items, conversations and threads."""

import contextlib
import json
import threading
import time
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from sqlite3 import Connection
from typing import Any, Literal

from . import chunks
from .database import Database, RecordError, storable
from .deleting import delete_stored, make_room
from .recorder import Recorder
from .redaction import spells_a_key, without_credentials
from .steps import encode

MEMORY_BYTES = 256 << 20

Kind = Literal["response", "item", "conversation", "thread"]
Entries = Mapping[tuple[str, Kind], Any]  # values by id and kind


class Store:
    """Values by id. Each belongs to an owner, whose values are written and deleted together.

    They are kept in the record if there is one. Otherwise they are kept in memory, as are those
    that hold an API key, and those that a full disk refuses.
    """

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self._stale: set[str] = set()  # owners whose values in the record are outdated
        self.lock = threading.RLock()  # hold it to read a value and then change it

    @cached_property
    def _memory(self) -> Database:
        return Database.in_memory(MEMORY_BYTES)

    def put(self, owner: str, entries: Entries, keys: Collection[str] = ()) -> None:
        """Replace all of an owner's values."""
        with self.lock:
            values = list(entries.values())
            is_secret = spells_a_key(values, keys) or without_credentials(values) != values
            is_recorded = self._record(owner, {} if is_secret else entries) and not is_secret
            with self._memory.writing() as connection:
                _replace(connection, owner, {} if is_recorded else entries)
                make_room(connection, MEMORY_BYTES)

    def get(self, kind: Kind, name: str) -> Any:
        """A value, or None. Reading it makes its owner the last to be evicted."""
        query = "SELECT owner, content FROM stored WHERE id = ? AND kind = ? ORDER BY used DESC"
        with self.lock:
            for database in (self._memory, *([self._recorder.database] if self._recorder else [])):
                with database.reading() as connection:
                    row = connection.execute(query, (storable(name), kind)).fetchone()
                    if not row or (database is not self._memory and row["owner"] in self._stale):
                        continue
                    value = json.loads(chunks.get(connection, row["content"]))
                with contextlib.suppress(RecordError), database.writing() as connection:
                    touch = "UPDATE stored SET used = ? WHERE owner = ?"
                    connection.execute(touch, (time.time(), row["owner"]))
                return value
        return None

    def _record(self, owner: str, entries: Entries) -> bool:
        if not self._recorder:
            return False
        if self._recorder.write(partial(self._replace_with_stale, owner, entries)):
            self._stale.clear()
            return True
        with contextlib.suppress(RecordError), self._recorder.database.reading() as connection:
            if not connection.execute("SELECT 1 FROM stored WHERE owner = ?", (owner,)).fetchone():
                return False
        self._stale.add(owner)
        return False

    def _replace_with_stale(self, owner: str, entries: Entries, connection: Connection) -> None:
        for stale in self._stale:
            delete_stored(connection, stale)
        _replace(connection, owner, entries)


def _replace(connection: Connection, owner: str, entries: Entries) -> None:
    # The new values come first, so that what they share with the old ones is not written again.
    contents = {key: chunks.put(connection, encode(value)) for key, value in entries.items()}
    delete_stored(connection, owner)
    rows = [(*key, owner, time.time(), content) for key, content in contents.items()]
    connection.executemany("INSERT INTO stored VALUES (?, ?, ?, ?, ?)", rows)
