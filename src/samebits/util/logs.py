"""The log of samebits' own processes. These settings are never applied to the user's process."""

import json
import logging
import os
from datetime import UTC, datetime
from typing import Literal

from .terminal import one_line

LogFormat = Literal["text", "json"]
FORMAT_VARIABLE = "_SAMEBITS_LOG_FORMAT"  # passes a server's format on to its engines


def log_to_stderr(form: LogFormat | None = None, model: str | None = None) -> None:
    """Send the log to standard error.

    Under a `form`, here or in the parent process, each line has its time and level, and `model`.
    """
    if form:
        os.environ[FORMAT_VARIABLE] = form
    handler = logging.StreamHandler()
    if chosen := os.environ.get(FORMAT_VARIABLE):
        handler.setFormatter(_Formatter(chosen == "json", model))
    for name, level in (("samebits", logging.INFO), ("uvicorn", logging.WARNING)):
        logging.getLogger(name).handlers = [handler]
        logging.getLogger(name).setLevel(level)


class _Formatter(logging.Formatter):
    """Writes a record with the fields that were given as `extra={"fields": ...}`."""

    def __init__(self, as_json: bool, model: str | None) -> None:
        super().__init__()
        self._as_json, self._fields = as_json, {"model": model} if model else {}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message, fields = super().format(record), self._fields | getattr(record, "fields", {})
        if self._as_json:
            line = {"time": time, "level": record.levelname, "message": message} | fields
            return json.dumps(line)
        pairs = (f"{name}={_as_word(value)}" for name, value in fields.items())
        return " ".join((time, record.levelname, message, *pairs))


def _as_word(value: object) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if one_line(text) == text and set(' "').isdisjoint(text) else json.dumps(text)
