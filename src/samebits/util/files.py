"""Reads text and JSON however an editor saved them, and guards files that are written."""

import contextlib
import fcntl
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO


def cache_folder() -> Path:
    """The folder for files that samebits can make again, such as compiled kernels."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SAMEBITS_CACHE_DIR") or Path(home, "samebits"))


def read_text(path: Path) -> str:
    try:
        with open_text(path, errors="strict") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start})") from None


@contextlib.contextmanager
def open_text(path: Path, errors: str = "backslashreplace") -> Iterator[TextIO]:
    """Open UTF-8 or UTF-16 text. By default a bad byte becomes a \\x escape, which JSON refuses."""
    try:
        with path.open("rb") as raw:
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def open_exclusively(path: Path) -> io.BufferedRandom:
    """Open or create a file, to read from its start and to append, with nobody else writing."""
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ValueError(f"another run is writing {path}") from None
    except OSError:
        pass  # some network file systems have no locks
    file.seek(0)
    return file


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
    return value
