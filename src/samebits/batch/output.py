"""A batch's output file: a result for each request so far, in the input's order.

Each result has an id made from its request. So the results themselves say where a run stopped, and
whether they belong to this input.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ..util.files import open_exclusively
from .lines import Entry
from .stored import MALFORMED, StoredResult


class Output:
    """An output file, locked until it is closed."""

    def __init__(self, path: Path) -> None:
        self.name, self._file = str(path), open_exclusively(path)
        self._path = path.resolve()
        # Results that replace earlier ones are written to this draft first. It always holds the
        # output's first lines, whole.
        self._draft_path = self._path.with_name(f".{self._path.name}.revised")
        if self._draft_path.exists():
            self._recover_draft()

    @property
    def is_empty(self) -> bool:
        return not self._path.stat().st_size

    def finished(self, entries: Iterator[Entry]) -> Iterator[tuple[Entry, StoredResult]]:
        """The entries that have a result. A result that was cut short is removed."""
        with self._path.open("rb") as file:
            for number in itertools.count(1):
                position = file.tell()
                if not (start := file.read(1)):
                    return
                head = entry.result_head() if (entry := next(entries, None)) else b""
                # Read no further, since it may be any file.
                start += file.readline(max(len(head) - 1, 0))
                if not entry or not head.startswith(start):
                    raise ValueError(
                        f"{self.name} exists, and its line {number} is not a result for this "
                        "input; choose another output file, or remove that one"
                    )
                if not (line := start + file.readline()).endswith(b"\n"):
                    self._file.truncate(position)
                    return
                try:
                    stored = StoredResult(line)
                except MALFORMED:
                    raise ValueError(f"{self.name} is damaged at line {number}") from None
                yield entry, stored

    def append(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    @contextlib.contextmanager
    def revising(self) -> Iterator[Callable[[int, bytes], None]]:
        """A context whose function replaces the line at an index. Indices must rise."""
        draft: BinaryIO | None = None
        with self._path.open("rb") as old, self._path.open("rb") as uncopied:
            lines = enumerate(old)

            def replace_line(index: int, line: bytes) -> None:
                nonlocal draft
                stored = next(text for place, text in lines if place == index)
                if stored != line:
                    draft = draft or open_exclusively(self._draft_path)
                    while uncopied.tell() < old.tell() - len(stored):
                        draft.write(uncopied.readline())
                    uncopied.readline()
                    draft.write(line)
                    draft.flush()

            try:
                yield replace_line
            finally:
                if draft:
                    draft.close()
                    self._recover_draft()

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _recover_draft(self) -> None:
        """Complete the draft with the output's later lines, and put it in the output's place."""
        draft, whole_bytes = open_exclusively(self._draft_path), 0
        with self._path.open("rb") as old:
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), draft):
                if old.readline().partition(b",")[0] != line.partition(b",")[0]:  # their ids
                    draft.close()  # the output that it revised has since been removed
                    self._draft_path.unlink()
                    return
                whole_bytes += len(line)
            draft.truncate(whole_bytes)
            shutil.copyfileobj(old, draft)
        draft.flush()
        os.fsync(draft.fileno())
        shutil.copymode(self._path, self._draft_path)
        self._draft_path.replace(self._path)
        self._file.close()
        self._file = draft
