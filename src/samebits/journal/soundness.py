"""Finds a record's damaged rows. SQLite has no checksums, and only chunks have digests."""

import logging
from sqlite3 import Connection

from .database import RecordError

log = logging.getLogger(__name__)

_ID = f"'ep_{'[0-9a-f]' * 12}'"
_TIMES = f"BETWEEN 0 AND {2**34}"
# For each table, the condition that a row must meet to be read.
SOUND = {
    "episodes": f"""(id GLOB {_ID} AND coalesce(forked_from, id) GLOB {_ID}
        AND typeof(id) = 'text' AND typeof(title) = 'text' AND 'blob' NOT IN
            (typeof(model), typeof(session), typeof(forked_from))
        AND started {_TIMES} AND updated {_TIMES} AND typeof(steps) = 'integer'
        AND typeof(branches) = 'integer' AND typeof(forked_at) IN ('integer', 'null')) IS TRUE""",
    "steps": f"""(episode GLOB {_ID} AND typeof(number) = 'integer' AND typeof(depth) = 'integer'
        AND number > coalesce(parent, 0) AND (parent IS NULL OR EXISTS (SELECT 1 FROM steps AS other
            WHERE other.episode = steps.episode AND other.number = steps.parent))) IS TRUE""",
    "events": f"""(time {_TIMES} AND typeof(kind) = 'text' AND typeof(details) = 'text'
        AND json_valid(details) AND json_type(details) = 'object') IS TRUE""",
}


def require_sound(connection: Connection, episode: str) -> None:
    query = f"""SELECT (SELECT {SOUND["episodes"]} FROM episodes WHERE id = ?1)
        AND (SELECT min({SOUND["steps"]}) FROM steps WHERE episode = ?1)"""
    if not connection.execute(query, (episode,)).fetchone()[0]:
        raise RecordError(f"the record is damaged in the episode {episode!r}")


def sound_rows(connection: Connection, table: str) -> str:
    """The condition that leaves out a table's damaged rows. If it has any, the log says so."""
    query = f"SELECT count(*) FROM {table} WHERE NOT {SOUND[table]}"
    if count := connection.execute(query).fetchone()[0]:
        log.warning("The record is damaged: %d of its %s are left out", count, table)
    return SOUND[table] if count else "TRUE"
