"""Reads the items of a comparison, and pairs the two sides' items."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..batch.answering import read_body
from ..batch.lines import Entry, read_entries
from ..server.api.common import Generating
from ..server.api.table import BATCH_APIS
from ..server.errors import EXPECTED, explain

GivenItems = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


class Item(NamedTuple):
    name: str  # its custom_id
    a: Entry
    b: Entry


def paired_items(items: GivenItems, against: GivenItems | None) -> list[Item]:
    """Pair lines by their custom_id. A line of `against` inherits `expected` and `choices`."""
    ours = _read(items)
    theirs = ours if against is None else _read(against)
    if lone := ours.keys() ^ theirs.keys():
        raise ValueError(f"the custom_id {min(lone)!r} is in only one of the two inputs")
    for name, entry in theirs.items():
        entry.extras.update(ours[name].extras | entry.extras)
    return [Item(name, entry, theirs[name]) for name, entry in ours.items()]


def _read(given: GivenItems) -> dict[str, Entry]:
    if isinstance(given, str | os.PathLike):
        return _read_file(Path(given).expanduser(), str(given))
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in given)
        file.flush()
        return _read_file(Path(file.name), "the items")


def _read_file(path: Path, name: str) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for entry in read_entries(path):
        if problem := entry.problem or _problem_of(entry):
            raise ValueError(f"line {entry.line} of {name}: {problem}")
        if (first := entries.setdefault(str(entry.custom_id), entry)) is not entry:
            raise ValueError(
                f"lines {first.line} and {entry.line} of {name} have the same custom_id"
            )
    if not entries:
        raise ValueError(f"there are no requests in {name}")
    return entries


def _problem_of(entry: Entry) -> str | None:
    if not issubclass(BATCH_APIS[entry.url], Generating):
        return f"{entry.url} generates nothing, so it cannot be compared"
    try:
        read_body(entry)
    except EXPECTED as error:
        return explain(error).message
    return None
