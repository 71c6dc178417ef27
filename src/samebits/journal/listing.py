"""Lists a record's episodes and events, without reading their steps."""

import json
from collections.abc import Iterator
from sqlite3 import Connection
from typing import Any

from .database import storable
from .soundness import require_sound, sound_rows

ISO_TIME = "strftime('%Y-%m-%dT%H:%M:%SZ', {}, 'unixepoch')"
FIELDS = {name: name for name in ("id", "steps", "branches")}
FIELDS |= {name: ISO_TIME.format(name) for name in ("started", "updated")}
FIELDS |= {name: name for name in ("model", "session", "forked_from", "forked_at", "title")}
AS_JSON = "json_object({})".format(", ".join(f"'{name}', {x}" for name, x in FIELDS.items()))


def find_episodes(
    connection: Connection, columns: str, since: float = 0, text: str | None = None
) -> Iterator[Any]:
    """Rows of these columns, oldest first, for the episodes since a time that hold a text."""
    is_sound = sound_rows(connection, "episodes")
    query = f"SELECT {columns} FROM episodes WHERE updated >= :since AND {is_sound}"
    if text is not None:
        query += """ AND id IN (
            SELECT episode FROM texts JOIN steps ON steps.id = step WHERE instr(text, :text))"""
    return connection.execute(
        f"{query} ORDER BY rowid", {"since": since, "text": storable(text or "")}
    )


def episodes_before(connection: Connection, time: float) -> list[str]:
    return [
        name for [name] in connection.execute("SELECT id FROM episodes WHERE updated < ?", (time,))
    ]


def describe_episode(connection: Connection, episode: str) -> dict[str, Any]:
    require_sound(connection, episode)
    query = f"SELECT {AS_JSON} FROM episodes WHERE id = ?"
    return json.loads(connection.execute(query, (episode,)).fetchone()[0])


def find_events(
    connection: Connection, since: float = 0, until: float = float("inf")
) -> list[dict[str, Any]]:
    is_sound = sound_rows(connection, "events")
    query = f"SELECT * FROM events WHERE time BETWEEN ? AND ? AND {is_sound} ORDER BY time"
    rows = connection.execute(query, (since, until))
    return [{"time": time, "event": kind} | json.loads(details) for time, kind, details in rows]


def events_during(connection: Connection, episode: str) -> list[dict[str, Any]]:
    query = "SELECT started, updated FROM episodes WHERE id = ?"
    return find_events(connection, *connection.execute(query, (episode,)).fetchone())


def resolve_episode(connection: Connection, name: str) -> str:
    """An episode's id, from a beginning of that id or from the id of one of its responses."""
    query = """SELECT id FROM episodes WHERE id >= :id AND id < :id || '~' UNION
        SELECT episode FROM steps WHERE response_id = :name LIMIT 2"""
    given = {"name": storable(name), "id": f"ep_{storable(name).removeprefix('ep_')}"}
    found = [row[0] for row in connection.execute(query, given)]
    if not found or given["id"] == "ep_":
        raise ValueError(f"the record has no episode {name!r}; `samebits episodes` lists them")
    if len(found) > 1:
        raise ValueError(f"{name!r} could be several episodes, such as {' and '.join(found)}")
    return str(found[0])
