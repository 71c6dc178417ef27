"""Checks a batch's results against a model.

Each request runs again under its reported seed, with the claimed tokens as its drafts. So an honest
answer is computed in one pass, and whatever comes out is the model's own.
"""

import asyncio
import itertools
import json
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..config import EngineConfig, SpeculativeConfig
from ..engine.checked import ModelInfo
from ..server.options import ServerOptions
from ..server.service import Service
from .answering import in_order, start_handler
from .claims import Claim
from .lines import Entry, read_entries
from .records import read_records

# More rows would run no faster, and more would be lost where text is cut into other tokens.
DRAFTS = SpeculativeConfig(method="prediction", num_speculative_tokens=47, adaptive=False)
MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError, RecursionError)


def audit(
    model: str, config: EngineConfig, source: Path, target: Path, report: Callable[[str], None]
) -> Counter[str]:
    """Counts results as "true", "false" or "errors", and the true ones' "tokens"."""
    results, entries = _Results(target), read_entries(source)
    first = next(entries, None)
    if first is None:
        raise ValueError(f"{source} holds no requests")
    if config.kv_layout != "shared":
        config = replace(config, speculative_config=config.speculative_config or DRAFTS)
    with Service(model, config, ServerOptions()) as service:
        auditor = _Auditor(results, service.engine.info, report)
        asyncio.run(auditor.run(service, itertools.chain([first], entries)))
    return auditor.counts


class _Results:
    """Finds each request's result by its custom_id, since tools sort and reformat such files."""

    def __init__(self, path: Path) -> None:
        self.path, self._records = path, read_records(path, sys.maxsize)
        self._passed = defaultdict[str, deque[dict[str, Any]]](deque)
        if not self._read():
            raise ValueError(f"{path} holds no results")

    def take(self, custom_id: Any) -> dict[str, Any] | None:
        key = json.dumps(custom_id)
        while key not in self._passed:
            if not self._read():
                return None
        result = self._passed[key].popleft()
        if not self._passed[key]:
            del self._passed[key]
        return result

    def left(self) -> list[str]:
        while self._read():
            pass
        return list(self._passed)

    def _read(self) -> bool:
        if not (record := next(self._records, None)):
            return False
        try:
            result = json.loads(record.text)
            if not result.get("error") and not result["response"]["body"]:
                raise ValueError
            self._passed[json.dumps(result["custom_id"])].append(result)
        except MALFORMED:
            raise ValueError(f"line {record.line} of {self.path} is not a batch's result") from None
        return True


class _Auditor:
    def __init__(self, results: _Results, info: ModelInfo, report: Callable[[str], None]) -> None:
        self._results, self._info, self._report = results, info, report
        self._claims: dict[str, Claim] = {}  # by the entry's id, while it runs
        self.counts = Counter[str]()

    async def run(self, service: Service, entries: Iterator[Entry]) -> None:
        with tqdm(desc="Results", leave=False, disable=None) as bar:
            async for result in in_order(start_handler(service), self._to_repeat(entries)):
                claim = self._claims.pop(result.entry.id)
                if finding := claim.judge(result):
                    self._refute(result.entry, finding)
                else:
                    self.counts.update(true=1, tokens=claim.tokens or 0)
                bar.update()
        for custom_id in self._results.left():
            self.counts["false"] += 1
            self._report(f"custom_id {custom_id}: it has a result, but no request")

    def _to_repeat(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if (result := self._results.take(entry.custom_id)) is None:
                self._refute(entry, "it has no result")
            elif result.get("error"):
                self.counts["errors"] += 1
            elif entry.problem:
                self._refute(entry, f"it has an answer, but {entry.problem}")
            else:
                try:
                    self._claims[entry.id] = Claim(entry, result["response"]["body"], self._info)
                except MALFORMED:
                    self._refute(entry, "its result is not in the form of an answer")
                    continue
                yield self._claims[entry.id].entry

    def _refute(self, entry: Entry, finding: str) -> None:
        self.counts["false"] += 1
        self._report(f"line {entry.line}, custom_id {json.dumps(entry.custom_id)}: {finding}")
