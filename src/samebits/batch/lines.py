"""The lines of a batch file and of its results.

Results are written in the input's order, and each has an id made from its request. So the
results themselves say where a run stopped, and whether they belong to this input.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..server.middleware import MAX_BODY_BYTES
from ..util.files import UNREADABLE, read_lines

URLS = ("/v1/chat/completions", "/v1/completions")


class Entry(NamedTuple):
    line: int
    id: str
    custom_id: Any = None
    url: str = ""
    body: bytes = b""
    problem: str | None = None

    def result(self, status: int | None = None, body: Any = None) -> bytes:
        """Without a status, the request could not be sent at all."""
        response = status and {"status_code": status, "request_id": self.id, "body": body}
        error = None
        if status != 200:
            message = f"line {self.line}: {self.problem or body['error']['message']}"
            error = {"code": "invalid_request", "message": message, "line": self.line}
        record = {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}
        return json.dumps(record).encode() + b"\n"


class Progress(NamedTuple):
    results: int = 0
    errors: int = 0
    fingerprint: str | None = None


def read_entries(path: Path) -> Iterator[Entry]:
    for index, (number, text) in enumerate(read_lines(path, MAX_BODY_BYTES + 1)):
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        entry = Entry(number, f"batch_req_{index}_{digest[:16]}")
        try:
            request = _parse(text)
            entry = entry._replace(custom_id=_custom_id(request))
            yield entry._replace(url=_url(request), body=_body(request))
        except (ValueError, RecursionError) as error:
            nested = isinstance(error, RecursionError)
            yield entry._replace(problem="it is nested too deeply" if nested else str(error))


def skip_finished(results: BinaryIO, entries: Iterator[Entry]) -> tuple[Progress, list[Entry]]:
    """Take the entries that have a result. A result that was cut short is removed, and its entry
    is handed back.
    """
    progress, whole = Progress(), 0
    while start := results.read(1):
        entry = next(entries, None)
        head = json.dumps({"id": entry and entry.id})[:-1].encode()
        start += results.readline(len(head) - 1)  # before reading on: the file may be anything
        if not entry or not head.startswith(start):
            raise ValueError(
                f"{results.name} exists, and its line {progress.results + 1} is not a result for "
                "this input; choose another output file, or remove that one"
            )
        if not (line := start + results.readline()).endswith(b"\n"):
            results.truncate(whole)
            return progress, [entry]
        try:
            record = json.loads(line)
            fingerprint = ((record["response"] or {}).get("body") or {}).get("system_fingerprint")
            errors = progress.errors + bool(record["error"])
        except (ValueError, KeyError, AttributeError):
            raise ValueError(f"{results.name} is damaged at line {progress.results + 1}") from None
        progress = Progress(progress.results + 1, errors, fingerprint or progress.fingerprint)
        whole += len(line)
    return progress, []


def _parse(text: str) -> dict[str, Any]:
    if len(text) > MAX_BODY_BYTES:
        raise ValueError(f"it is longer than the limit of {MAX_BODY_BYTES} characters")
    if UNREADABLE in text:
        raise ValueError("it is not UTF-8 or UTF-16 text; save the file as UTF-8")
    try:
        request = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error.msg} at column {error.colno}") from None
    if not isinstance(request, dict):
        raise ValueError("it must be one JSON object")
    return request


def _custom_id(request: dict[str, Any]) -> str | int:
    if type(request.get("custom_id")) not in (str, int):
        raise ValueError("custom_id must be a string")
    return request["custom_id"]


def _url(request: dict[str, Any]) -> str:
    if str(request.get("method", "POST")).upper() != "POST":
        raise ValueError("method must be POST")
    if request.get("url") not in URLS:
        raise ValueError(f"url must be {' or '.join(URLS)}")
    return request["url"]


def _body(request: dict[str, Any]) -> bytes:
    if not isinstance(body := request.get("body"), dict):
        raise ValueError("body must be a JSON object")
    if body.get("stream"):
        raise ValueError("a batch cannot stream")
    return json.dumps(body).encode()
