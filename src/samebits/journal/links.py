"""Finds the earlier step that a prompt extends.

Each step leaves *ends*: the texts with which its next turn may begin. An end is filed under its
*anchor*, the hash of its whole blocks, so a search need not try every length.
"""

import hashlib
from collections.abc import Iterator
from sqlite3 import Connection, Row
from typing import NamedTuple

BLOCK = 256  # bytes
MAX_CANDIDATES = 256  # steps with the same end, such as the first steps of repeated greedy runs

CANDIDATES = f"""
SELECT * FROM (
    SELECT steps.*, ends.repeats, episodes.noise, EXISTS (
        SELECT 1 FROM steps AS later
        WHERE later.episode = steps.episode AND later.parent = steps.number
    ) AS is_continued
    FROM ends JOIN steps ON steps.id = ends.step JOIN episodes ON episodes.id = steps.episode
    WHERE anchor = :anchor AND length = :length AND digest = :digest AND (:is_whole OR NOT repeats)
        AND (:session IS NULL OR session = :session OR forked_from IS NOT NULL)
    ORDER BY ends.step DESC LIMIT {MAX_CANDIDATES}
) ORDER BY is_continued, id DESC LIMIT 1
"""


class Link(NamedTuple):
    step: Row  # with `repeats` set if the prompt is that step's own, and its episode's `noise`
    rest: str  # what the prompt adds


def add_end(connection: Connection, step: int, text: str, repeats: bool = False) -> None:
    data = _bytes(text)
    anchor = hashlib.sha256(data[: len(data) // BLOCK * BLOCK])
    row = (_short(anchor), len(data), _short(hashlib.sha256(data)), step, repeats)
    connection.execute("INSERT OR IGNORE INTO ends VALUES (?, ?, ?, ?, ?)", row)


def find_link(connection: Connection, text: str, session: str | None) -> Link | None:
    """The step with the longest end that begins this text, outside other sessions.

    Among equals, a step that nothing has continued comes first, and then the latest.
    """
    data = _bytes(text)
    for start, anchor in reversed(list(_anchors(data))):
        query = "SELECT max(length) FROM ends WHERE anchor = ? AND length < ?"
        length, key = len(data) + 1, _short(anchor)
        while length := connection.execute(query, (key, length)).fetchone()[0]:
            whole = anchor.copy()
            whole.update(data[start:length])
            given = {"anchor": key, "length": length, "digest": _short(whole), "session": session}
            found = connection.execute(CANDIDATES, given | {"is_whole": length == len(data)})
            if step := found.fetchone():
                return Link(step, data[length:].decode(errors="surrogatepass"))
    return None


def _anchors(data: bytes) -> Iterator[tuple[int, "hashlib._Hash"]]:
    state = hashlib.sha256()
    for start in range(0, len(data) + 1, BLOCK):
        yield start, state.copy()
        state.update(data[start : start + BLOCK])


def _short(state: "hashlib._Hash") -> bytes:
    return state.digest()[:10]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
