"""The trace file: a header, then a JSON line for each step. See `docs/scheduling.md`."""

import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..config import EngineConfig
from ..execution.reading import SpanResult
from ..scheduling.plan import Plan
from ..util.files import open_exclusively, open_text

log = logging.getLogger(__name__)

MARK = {"format": "samebits-trace"}
VERSION = 1


class TraceWriter:
    """Writes a trace file. It overwrites an earlier trace, but refuses any other existing file."""

    def __init__(self, path: str, config: EngineConfig) -> None:
        self._file = open_exclusively(Path(path))
        opening = json.dumps(MARK)[:-1].encode()
        if self._file.read(len(opening)) not in (b"", opening):
            self._file.close()
            raise ValueError(f"trace_file {path} exists and is not a trace; choose another name")
        self._file.truncate(0)
        self._zero = time.perf_counter()
        self._arrived: dict[str, float] = {}
        self._write(MARK | {"version": VERSION, "chunked_prefill": config.enable_chunked_prefill})

    def arrive(self, request_id: str) -> None:
        self._arrived[request_id] = self._since(time.perf_counter())

    def step(self, began: float, plan: Plan, results: list[SpanResult]) -> None:
        """Record a step. Call this before the step's results are committed."""
        spans = [
            {
                "request": x.span.seq.request_id,
                "kind": "decode" if x.span.seq.decoding else "prefill",
                "position": x.span.start,
                "tokens": x.span.stop - x.span.start,
                "drafted": len(x.drafts),
                "accepted": x.accepted,
            }
            for x in results
        ]
        events = {
            "arrived": self._arrived,
            "reused": {
                x.seq.request_id: x.start for x in plan.spans if x.start and x.seq in plan.admitted
            },
            "preempted": [seq.request_id for seq in plan.preempted],
            "spans": spans,
        }
        if any(events.values()):
            self._write(
                {"start": self._since(began), "end": self._since(time.perf_counter())} | events
            )
            self._arrived = {}

    def close(self) -> None:
        self._file.close()

    def _since(self, moment: float) -> float:
        return round(moment - self._zero, 6)

    def _write(self, record: dict[str, Any]) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()
        except OSError as error:  # a full disk must not stop the answers
            log.warning("The trace ends here: %s", error)
            self._file.raw.close()


def read_trace(path: Path) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
    """The header and the steps. A last line that was cut short is left out."""
    records = _records(path)
    header = next(records, {})
    if header.get("format") != MARK["format"]:
        raise ValueError(f"{path} is not a samebits trace; write one with --trace-file")
    if header.get("version") != VERSION:
        raise ValueError(
            f"{path} is a trace of version {header.get('version')}; this release reads {VERSION}"
        )
    return header, records


def _records(path: Path) -> Iterator[dict[str, Any]]:
    damaged = 0
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            if damaged:
                raise ValueError(f"{path} is not a samebits trace, or is damaged at line {damaged}")
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError, RecursionError):
                damaged = number
