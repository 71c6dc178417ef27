"""Reads a record's steps."""

import json
from collections.abc import Iterator
from sqlite3 import Connection, Row

from . import chunks
from .database import Database
from .listing import resolve_episode
from .soundness import require_sound
from .steps import Placed, Setup, Step


def load_step(connection: Connection, row: Row) -> Step:
    fields = {"setup": json.loads(chunks.get(connection, row["setup"]))}
    for line in chunks.get(connection, row["content"]).splitlines():
        fields |= json.loads(line)
    return Step.from_json(fields)


class Reader:
    """A reader of a record's episodes and steps.

    Each step is read in a transaction of its own, so that a long command delays no writer.
    """

    def __init__(self, database: Database) -> None:
        self.database = database

    def resolve(self, name: str) -> str:
        with self.database.reading() as connection:
            return resolve_episode(connection, name)

    def steps(self, episode: str) -> Iterator[Placed]:
        return self.load(self._rows(episode))

    def path(self, name: str, through: int | None = None) -> list[Placed]:
        """The steps of one branch, from the episode's start.

        EPISODE:STEP names the branch that ends at that step. Otherwise it is the longest branch,
        or the longest that has the step `through`.
        """
        name, _, last = name.partition(":")
        episode = self.resolve(name)
        rows = {row["number"]: row for row in self._rows(episode)}
        for wanted in (last, through):
            if wanted not in ("", None) and str(wanted) not in map(str, rows):
                raise ValueError(
                    f"{episode} has the steps 1 to {len(rows)}, and no step {wanted!r}"
                )
        reaching = {number for number, row in rows.items() if through in (None, number)}
        for number, row in rows.items():  # a step comes after its parent
            if row["parent"] in reaching:
                reaching.add(number)
        if last and int(last) not in reaching:
            raise ValueError(f"step {through} is not on the branch that ends at step {last}")
        path = [rows[int(last) if last else max(reaching, key=lambda x: (rows[x]["depth"], x))]]
        while path[-1]["parent"]:
            path.append(rows[path[-1]["parent"]])
        return list(self.load(path[::-1]))

    def by_setup(self, episode: str | None, since: float) -> list[tuple[Setup, list[Row]]]:
        """The rows of an episode's steps, or of all, grouped by the model that answered."""
        query = """SELECT steps.id, episode, number, setup FROM steps JOIN episodes
            ON episodes.id = episode WHERE (?1 IS NULL OR episode = ?1) AND updated >= ?2
            ORDER BY episodes.rowid, number"""
        groups: dict[bytes, list[Row]] = {}
        with self.database.reading() as connection:
            for row in connection.execute(query, (episode, since)):
                groups.setdefault(row["setup"], []).append(row)
            for name in {row["episode"] for rows in groups.values() for row in rows}:
                require_sound(connection, name)
            setups = (Setup(**json.loads(chunks.get(connection, digest))) for digest in groups)
            return list(zip(setups, groups.values(), strict=True))

    def load(self, rows: list[Row]) -> Iterator[Placed]:
        """The steps that `rows` name, except any that has been deleted meanwhile."""
        query = "SELECT * FROM steps WHERE episode = ? AND number = ?"
        for wanted in rows:
            with self.database.reading() as connection:
                row = connection.execute(query, (wanted["episode"], wanted["number"])).fetchone()
                step = row and load_step(connection, row)
            if step:
                yield Placed(row["episode"], row["number"], row["parent"], step)

    def _rows(self, episode: str) -> list[Row]:
        query = "SELECT * FROM steps WHERE episode = ? ORDER BY number"
        with self.database.reading() as connection:
            require_sound(connection, episode)
            return connection.execute(query, (episode,)).fetchall()
