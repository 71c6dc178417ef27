"""Finds the requests in a file: one on each line, or as JSON tools write a list of them."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from ..util.files import open_text

BLANK = "\ufeff\x1a \t\n"  # concatenated files have a byte order mark at each join
SPACE = re.compile(f"[{BLANK}]*")


class Record(NamedTuple):
    line: int
    text: str


def read_records(path: Path, longest: int) -> Iterator[Record]:
    """The records in a file.

    JSON Lines are streamed, each cut to `longest` characters. Any other form is read whole.
    """
    with open_text(path) as file:
        number, line = 1, file.readline(longest)
        while line and not line.strip(BLANK):
            number, line = number + 1, file.readline(longest)
        if not line.lstrip(BLANK).startswith("[") and line.strip(BLANK) != "{":
            yield from _lines(file, number, line, longest)
            return
        text = "\n" * (number - 1) + line + file.read()
    try:
        yield from list(_values(text))
    except (ValueError, RecursionError) as error:
        if text.rstrip(BLANK).endswith(("]", "\n}")) and not _is_json(line):
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        lines = io.StringIO(text)  # JSON Lines after all, with a bad first line
        yield from _lines(lines, 1, lines.readline(longest), longest)


def _lines(file: TextIO, number: int, line: str, longest: int) -> Iterator[Record]:
    while line:
        if len(line) == longest and not line.endswith("\n"):
            while (rest := file.readline(1 << 20)) and not rest.endswith("\n"):
                pass
            yield Record(number, line)
        elif text := line.strip(BLANK):
            yield Record(number, text)
        number, line = number + 1, file.readline(longest)


def _values(text: str) -> Iterator[Record]:
    """The entries of one JSON array, or JSON values that follow each other."""
    decoder = json.JSONDecoder()
    at, stop = _skip_space(text, 0), len(text.rstrip(BLANK))
    if is_array := text[at] == "[":
        if decoder.raw_decode(text, at)[1] != stop:
            raise ValueError("something follows its array")
        at, stop = _skip_space(text, at + 1), stop - 1
    line, counted = 1, 0
    while at < stop:
        end = decoder.raw_decode(text, at)[1]
        line, counted = line + text.count("\n", counted, at), at
        yield Record(line, text[at:end])
        at = _skip_space(text, end)
        if is_array:
            at = _skip_space(text, at + 1)  # past the comma


def _skip_space(text: str, at: int) -> int:
    return SPACE.match(text, at).end()  # type: ignore[union-attr]


def _is_json(text: str) -> bool:
    try:
        json.loads(text.strip(BLANK))
    except (ValueError, RecursionError):
        return False
    return True
