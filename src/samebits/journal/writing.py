"""Adds steps, forks and events to a record. Each function runs within its caller's transaction."""

import json
import secrets
import time
from sqlite3 import Connection, Row
from typing import Any, NamedTuple

from . import chunks
from .database import storable
from .links import add_end, find_link
from .reading import load_step
from .steps import Placed, Step, encode
from .transcripts import answered_text, continuations, title_of, transcript


class StepNoise(NamedTuple):
    seed: int | None  # the request's own
    key: int
    offset: int

    @classmethod
    def of(cls, step: Step) -> "StepNoise":
        return cls(step.params.get("seed"), step.noise_key, step.noise_offset)


def add_step(connection: Connection, step: Step, session: str | None) -> None:
    """Add a step to the episode that it extends, or else to its session's, or else to a new one."""
    text, session = transcript(step.source), session and storable(session)
    parent: Row | None
    if link := find_link(connection, text, session):
        parent, text = link
        episode = parent["episode"]
        if parent["repeats"]:  # a live agent has asked for a fork's last step
            if load_step(connection, parent).answers == step.answers:
                return
            query = "SELECT * FROM steps WHERE episode = ? AND number = ?"
            parent = connection.execute(query, (episode, parent["parent"])).fetchone()
    elif parent := _latest_step(connection, session):
        episode, earlier = parent["episode"], load_step(connection, parent)
        known = set((transcript(earlier.source) + answered_text(earlier)).splitlines())
        text = "\n".join(line for line in text.splitlines() if line not in known)
    else:
        episode = _add_episode(connection, step, session=session)
    row = _insert(connection, episode, parent, step, text)
    conversation = (step.request or {}).get("conversation")
    owners = (step.response_id, storable(conversation) if isinstance(conversation, str) else None)
    query = "UPDATE steps SET response_id = ?, conversation_id = ? WHERE id = ?"
    connection.execute(query, (*owners, row["id"]))
    for end in continuations(step):
        add_end(connection, row["id"], end)


def add_fork(connection: Connection, original: list[Placed], at: int, steps: list[Step]) -> str:
    """Add an episode that leaves the path `original` at its step number `at`."""
    noise = json.dumps([StepNoise.of(placed.step) for placed in original])
    fields = {"forked_from": original[0].episode, "forked_at": at, "noise": noise}
    episode, parent, before = _add_episode(connection, steps[0], **fields), None, ""
    for step in steps:
        text = transcript(step.source)
        parent = _insert(connection, episode, parent, step, text.removeprefix(before))
        before = text
    assert parent
    add_end(connection, parent["id"], before, repeats=True)
    for end in continuations(steps[-1]):
        add_end(connection, parent["id"], end)
    return episode


def fork_noise(connection: Connection, text: str, session: str | None) -> StepNoise | None:
    """The original episode's noise for the step with this transcript, if that continues a fork."""
    if not connection.execute("SELECT 1 FROM episodes WHERE forked_from IS NOT NULL").fetchone():
        return None
    if not (link := find_link(connection, text, session and storable(session))):
        return None
    noise, index = json.loads(link.step["noise"] or "[]"), link.step["depth"] - link.step["repeats"]
    return StepNoise(*noise[index]) if index < len(noise) else None


def add_event(connection: Connection, kind: str, **details: Any) -> None:
    connection.execute(
        "INSERT INTO events VALUES (?, ?, ?)", (time.time(), kind, json.dumps(details))
    )


def _latest_step(connection: Connection, session: str | None) -> Row | None:
    query = """SELECT steps.* FROM episodes JOIN steps ON episode = episodes.id AND number = steps
        WHERE session = ?"""
    return connection.execute(query, (session,)).fetchone()


def _add_episode(connection: Connection, first: Step, **fields: Any) -> str:
    fields |= {"id": f"ep_{secrets.token_hex(6)}", "title": storable(title_of(first))}
    fields["model"] = first.setup.model and storable(first.setup.model)
    fields["started"] = time.time() if "forked_from" in fields else first.started
    _insert_row(connection, "episodes", fields)
    return str(fields["id"])


def _insert(connection: Connection, episode: str, parent: Row | None, step: Step, text: str) -> Row:
    """Insert a step. `text` is what its prompt adds to the episode, which searches will find."""
    follows = parent["number"] if parent else None
    query = "SELECT count(*) > 0 FROM steps WHERE episode = ? AND parent IS ?"
    [branches] = connection.execute(query, (episode, follows)).fetchone()
    query = (
        "UPDATE episodes SET steps = steps + 1, branches = branches + ?, updated = ? WHERE id = ?"
    )
    connection.execute(query, (branches, time.time(), episode))
    [number] = connection.execute("SELECT steps FROM episodes WHERE id = ?", (episode,)).fetchone()

    fields = step.as_json()
    setup = chunks.put(connection, encode(fields.pop("setup")))
    # These grow from turn to turn, so each begins a line and a chunk.
    growing = [{name: fields.pop(name)} for name in ("request", "source", "prompt_token_ids")]
    content = chunks.put(connection, *(encode(part) + b"\n" for part in (*growing, fields)))
    row = {"episode": episode, "number": number, "parent": follows}
    row |= {"depth": parent["depth"] + 1 if parent else 1, "setup": setup, "content": content}
    index = _insert_row(connection, "steps", row)
    _insert_row(connection, "texts", {"step": index, "text": storable(text + answered_text(step))})
    return connection.execute("SELECT * FROM steps WHERE id = ?", (index,)).fetchone()


def _insert_row(connection: Connection, table: str, row: dict[str, Any]) -> int | None:
    query = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    return connection.execute(query, list(row.values())).lastrowid
