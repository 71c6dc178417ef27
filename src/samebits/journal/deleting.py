"""Deletes from a record, on request or to keep it within its size."""

from sqlite3 import Connection

from . import chunks


def forget_episode(connection: Connection, episode: str) -> None:
    """Delete an episode, with the stored responses and conversations that hold its text."""
    query = "SELECT response_id, conversation_id FROM steps WHERE episode = ?"
    for owners in connection.execute(query, (episode,)).fetchall():
        for owner in filter(None, owners):
            delete_stored(connection, owner)
    _delete_episode(connection, episode)


def delete_stored(connection: Connection, owner: str) -> bool:
    """Delete a response, thread or conversation, with its items. Returns whether there was one."""
    rows = connection.execute("SELECT content FROM stored WHERE owner = ?", (owner,)).fetchall()
    for [content] in rows:
        chunks.release(connection, content)
    connection.execute("DELETE FROM stored WHERE owner = ?", (owner,))
    return bool(rows)


def make_room(connection: Connection, max_bytes: int) -> int:
    """Delete what was used longest ago, until the record fits. Returns how many episodes went."""
    size = """SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    oldest = """SELECT * FROM (SELECT updated, 'episode', id FROM episodes ORDER BY 1 LIMIT 1)
        UNION ALL SELECT * FROM (SELECT used, 'stored', owner FROM stored ORDER BY 1 LIMIT 1)
        UNION ALL SELECT * FROM (SELECT time, 'event', rowid FROM events ORDER BY 1 LIMIT 1)
        ORDER BY 1 LIMIT 1"""
    episodes = 0
    while connection.execute(size).fetchone()[0] > max_bytes:
        match tuple(connection.execute(oldest).fetchone() or ()):
            case _, "episode", episode:
                _delete_episode(connection, episode)
                episodes += 1
            case _, "stored", owner:
                delete_stored(connection, owner)
            case _, "event", event:
                connection.execute("DELETE FROM events WHERE rowid = ?", (event,))
            case _:
                break
    return episodes


def _delete_episode(connection: Connection, episode: str) -> None:
    query = "SELECT setup, content FROM steps WHERE episode = ?"
    for digests in connection.execute(query, (episode,)).fetchall():
        for digest in digests:
            chunks.release(connection, digest)
    connection.execute("DELETE FROM steps WHERE episode = ?", (episode,))
    connection.execute("DELETE FROM episodes WHERE id = ?", (episode,))
