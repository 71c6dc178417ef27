"""The lines of a batch file and of its results."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from ..server.api.common import Api
from ..server.api.table import BATCH_APIS
from ..server.limits import MAX_BODY_BYTES, MAX_NESTING, check_shape
from .records import read_records

OWN_KEYS = ("custom_id", "method", "url", "body")
UNDECODABLE = "it is not UTF-8 or UTF-16 text, or has a \\x escape; save it as JSON in UTF-8"


@dataclass(frozen=True, kw_only=True)
class Entry:
    index: int  # its position among the file's requests
    line: int
    id: str
    size: int  # in characters
    custom_id: Any = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # the line's other keys
    problem: str | None = None  # why the request cannot be sent at all
    time: datetime | None = None  # the time that the chat template sees
    adjust: Callable[[Api], None] | None = None  # may edit the checked request before it runs

    def result_head(self) -> bytes:
        """The first bytes of this entry's result line."""
        head = json.dumps({"id": self.id}).removesuffix("}")
        if self.problem == UNDECODABLE:  # releases have hashed such bytes in different ways
            head = head[: head.rindex("_") + 1]
        return head.encode()


@dataclass(frozen=True)
class Result:
    entry: Entry
    status: int | None = None  # none if the entry has a problem
    body: dict[str, Any] = field(default_factory=dict)
    api: Api | None = None  # the checked request, if checking passed

    @property
    def failed(self) -> bool:
        return self.status != 200

    def line(self, run: dict[str, Any] | None = None) -> bytes:
        """The result as a line of output.

        `run` describes what the answer depends on, besides its request and the model.
        """
        entry, response, error = self.entry, None, None
        if self.status:
            response = {"status_code": self.status, "request_id": entry.id, "body": self.body}
        if self.failed:
            message = f"line {entry.line}: {entry.problem or self.body['error']['message']}"
            code = "server_error" if self.status == 500 else "invalid_request"
            error = {"code": code, "message": message, "line": entry.line}
        record: dict[str, Any] = {
            "id": entry.id,
            "custom_id": entry.custom_id,
            "response": response,
            "error": error,
        }
        if run and not self.failed:
            record["run"] = run
        return json.dumps(record).encode() + b"\n"


def read_entries(path: Path) -> Iterator[Entry]:
    for index, (number, text) in enumerate(read_records(path, MAX_BODY_BYTES + 1)):
        digest = hashlib.sha256(text.encode()).hexdigest()
        entry = Entry(
            index=index, line=number, id=f"batch_req_{index}_{digest[:16]}", size=len(text)
        )
        try:
            request = _parse(text)
            entry = replace(entry, custom_id=_custom_id(request))
            check_shape(text.encode(), "it", MAX_NESTING + 1)  # the body is one level down
            entry = replace(entry, url=_url(request), body=_body(request))
            entry.extras.update({name: x for name, x in request.items() if name not in OWN_KEYS})
        except ValueError as error:
            entry = replace(entry, problem=str(error))
        except RecursionError:
            entry = replace(entry, problem="it is nested too deeply")
        yield entry


def _parse(text: str) -> dict[str, Any]:
    if len(text) > MAX_BODY_BYTES:
        raise ValueError(f"the line is longer than the limit of {MAX_BODY_BYTES} characters")
    try:
        request = json.loads(text)
    except json.JSONDecodeError as error:
        if "\\x" in text:  # as `open_text` writes bytes that do not decode
            raise ValueError(UNDECODABLE) from None
        raise ValueError(
            f"the line is not valid JSON: {error.msg} at column {error.colno}"
        ) from None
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
    path = str(request.get("url")).partition("?")[0].strip("/")
    url = "/v1/" + re.sub("^v[12]/", "", path)  # Azure's have no version
    if url not in BATCH_APIS:
        raise ValueError(f"url must be one of {', '.join(BATCH_APIS)}")
    return url


def _body(request: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(body := request.get("body"), dict):
        raise ValueError("body must be a JSON object")
    if body.get("stream"):
        raise ValueError("a batch cannot stream")
    return body
