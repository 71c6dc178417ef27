"""`samebits episodes`, `show`, `diff` and `forget`: the commands on a record that need no model."""

import json
import re
import sys
import time
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Annotated, TypeAlias

from cyclopts import Parameter

from ..journal import listing
from ..journal.database import Database
from ..util import checks
from ..util.terminal import one_line
from ..util.units import UNIT_SECONDS

DAYS_AGO = {"today": 0, "yesterday": 1}

Record: TypeAlias = Annotated[Path, Parameter(help="The folder that was given to --record.")]
EpisodeName: TypeAlias = Annotated[
    str, Parameter(help="An episode's id, a beginning of it, or the id of one of its responses.")
]
AsJson: TypeAlias = Annotated[bool, Parameter(name="--json", negative=(), help="Print JSON.")]
Since: TypeAlias = Annotated[
    str | None, Parameter(help="Only episodes since 30m, 12h, 1d, yesterday or 2026-12-01T09:00.")
]


def episodes(
    record: Record,
    /,
    *,
    since: Since = None,
    grep: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    events: Annotated[bool, Parameter(negative=())] = False,
    as_json: AsJson = False,
) -> None:
    """List a record's episodes, oldest first.

    Parameters
    ----------
    grep
        Only episodes with this exact text in a message, a tool's call or result, or an answer.
    events
        List starts, weight updates and adapters in place of episodes.
    """
    start = moment("--since", since)
    with Database.open(record).reading() as connection:
        if events:
            from ..episodes.display import event_line

            lines = list(
                map(json.dumps if as_json else event_line, listing.find_events(connection, start))
            )
        elif as_json:
            rows = listing.find_episodes(connection, listing.AS_JSON, start, grep)
            # SQLite leaves some control characters as they are.
            lines = [x if x.isprintable() else json.dumps(json.loads(x)) for [x] in rows]
        else:
            columns = f"id, {listing.FIELDS['updated']}, steps, branches, forked_from, title"
            lines = [f"{'EPISODE':<17}{'LAST STEP':<22}STEPS  BEGINS WITH"]
            lines += (_row(*row) for row in listing.find_episodes(connection, columns, start, grep))
    sys.stdout.write("\n".join([*lines, ""]))


def show(record: Record, episode: EpisodeName, /, *, as_json: AsJson = False) -> None:
    """Print an episode: each step's new messages and its answer, with branches and events."""
    from ..episodes.display import episode_lines
    from ..journal.reading import Reader

    reader = Reader(Database.open(record))
    name = reader.resolve(episode)
    with reader.database.reading() as connection:
        described = listing.describe_episode(connection, name)
        events = listing.events_during(connection, name)
    if as_json:
        steps = [placed.as_json() for placed in reader.steps(name)]
        print(json.dumps(described | {"steps": steps, "events": events}))
    else:
        for line in episode_lines(described, reader.steps(name), events):
            print(line)


def diff(record: Record, a: str, b: str, /, *, as_json: AsJson = False) -> None:
    """Say where two episodes part, and whether the input or the model parted first.

    Parameters
    ----------
    a
        An episode. EPISODE:STEP is the branch that ends at that step; the default is the longest.
    b
        Another.
    """
    from ..episodes.differences import compare_branches
    from ..episodes.display import difference_lines
    from ..journal.reading import Reader

    reader = Reader(Database.open(record))
    found = compare_branches(reader.path(a), reader.path(b))
    print(json.dumps(found) if as_json else "\n".join(difference_lines(found)))


def forget(
    record: Record, /, *names: str, before: str | None = None, as_json: AsJson = False
) -> None:
    """Delete episodes, with the stored responses and conversations that hold their text.

    Parameters
    ----------
    names
        The episodes.
    before
        Every episode whose last step came before 30d, yesterday or 2026-12-01.
    """
    from ..journal.deleting import forget_episode

    if bool(names) == (before is not None):
        raise ValueError("name the episodes to delete, or give --before, and not both")
    database = Database.open(record)
    with database.reading() as connection:
        doomed = [listing.resolve_episode(connection, name) for name in names]
        doomed += listing.episodes_before(connection, moment("--before", before))
    doomed = list(dict.fromkeys(doomed))
    for name in doomed:  # one at a time, so that a server's writes get their turn
        with database.writing() as connection:
            forget_episode(connection, name)
    database.shrink()
    print(json.dumps({"deleted": doomed}) if as_json else f"Episodes deleted: {len(doomed)}")


def moment(flag: str, given: str | None) -> float:
    """The Unix time of a flag's value, or 0 if it has none."""
    if given is None:
        return 0
    text = given.strip().lower()
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])", text):
        return time.time() - float(match[1]) * UNIT_SECONDS[match[2]]
    if text in DAYS_AGO:
        text = str(date.today() - timedelta(DAYS_AGO[text]))
    try:
        return datetime.fromisoformat(text.upper()).timestamp()
    except (ValueError, OverflowError):
        checks.refuse(
            flag, "an age such as 30m, 12h or 7d, today, yesterday, or an ISO date", given
        )


def _row(name: str, updated: str, steps: int, branches: int, origin: str | None, title: str) -> str:
    notes = f"[fork of {origin}] " if origin else ""
    if branches > 1:
        notes += f"[{branches} branches] "
    return f"{name}  {updated}  {steps:>5}  {notes}{one_line(title)}"
