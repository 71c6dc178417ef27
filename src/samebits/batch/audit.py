"""Checks a batch's results against a model.

Each request runs again under its reported seed, with the claimed tokens as its drafts. So an honest
answer is computed in one pass, and the reply that comes out is the model's own. The stored reply
must equal that one in every field but its id, its time and its count of cached tokens.
"""

import asyncio
import itertools
import json
import sys
from collections import Counter, abc, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..config import CHECKING_DRAFTS, EngineConfig, SpeculativeConfig
from ..intake.checked import with_adapter
from ..server.options import ServerOptions
from ..version import NUMERICS
from ..worker.messages import Command
from ..worker.service import Service
from .answering import in_order, start_handler
from .claims import Claim, adapter_of, under_any_name
from .lines import Entry, Result, read_entries
from .records import read_records
from .stored import MALFORMED, StoredResult


def audit(
    model: str,
    config: EngineConfig,
    source: Path,
    target: Path,
    report: Callable[[str], None],
    names: abc.Sequence[str] = (),
) -> Counter[str]:
    """Audit a batch, and count its results as "true", "false" or "errors".

    "tokens" counts the true results' tokens, and "earlier" the true results of an earlier release.
    `names` are the names that the model was served under.
    """
    results, entries = _Results(target), read_entries(source)
    first = next(entries, None)
    if first is None:
        raise ValueError(f"{source} holds no requests")
    if config.kv_layout != "shared" and not config.speculative_config:
        config = replace(config, speculative_config=SpeculativeConfig(**CHECKING_DRAFTS))
    with Service(model, config, model) as service:
        auditor = _Auditor(service, model, results, names, report)
        asyncio.run(auditor.run(itertools.chain([first], entries)))
    return auditor.counts


class _Results:
    """Finds each request's result by its custom_id, since tools sort and reformat such files."""

    def __init__(self, path: Path) -> None:
        self.path, self._records = path, read_records(path, sys.maxsize)
        self._passed = defaultdict[str, deque[StoredResult]](deque)
        if not self._read():
            raise ValueError(f"{path} holds no results")

    def take(self, custom_id: Any) -> StoredResult | None:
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
            result = StoredResult(record.text)
            self._passed[json.dumps(result.custom_id)].append(result)
        except MALFORMED:
            raise ValueError(f"line {record.line} of {self.path} is not a batch's result") from None
        return True


class _Auditor:
    def __init__(
        self,
        service: Service,
        model: str,
        results: _Results,
        names: abc.Sequence[str],
        report: Callable[[str], None],
    ) -> None:
        self._service, self._info = service, service.engine.info
        self._results, self._report = results, report
        self._names = list(names)  # if empty, the first result gives the model's name
        self._claims: dict[int, Claim] = {}  # keyed by the entry's index, while it runs
        self._fingerprints: dict[str, str] = {}  # keyed by the library versions, as JSON
        self._answered_names = {*names, model}
        self._options = ServerOptions().named(model)
        # Entries whose result says that their model is unknown.
        self._unknown_names: list[Entry] = []
        self.counts = Counter[str]()

    async def run(self, entries: Iterator[Entry]) -> None:
        with tqdm(desc="Results", leave=False, disable=None) as bar:
            handler = start_handler(self._service, self._options)
            async for result in in_order(handler, self._to_repeat(entries)):
                if claim := self._claims.pop(result.entry.index, None):
                    await self._judge_answer(claim, result)
                else:
                    self._judge_error(result.entry, is_valid=not result.failed)
                bar.update()
        for entry in self._unknown_names:
            self._judge_error(entry, is_valid=entry.body["model"] in self._answered_names)
        for custom_id in self._results.left():
            self.counts["false"] += 1
            self._report(f"custom_id {custom_id}: it has a result, but no request")

    def _to_repeat(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        for entry in entries:
            name = entry.body.get("model")
            if (stored := self._results.take(entry.custom_id)) is None:
                self._refute(entry, "it has no result")
            elif not stored.is_consistent:
                self._refute(entry, "its error, its status and its body contradict each other")
            elif stored.status == 404 and name and isinstance(name, str):
                self._unknown_names.append(replace(entry, body={"model": name}))
            elif stored.failed:
                yield under_any_name(entry, self._info)
            elif entry.problem:
                self._refute(entry, f"it has an answer, but {entry.problem}")
            elif not name and not self._is_its_name(str(stored.body.get("model"))):
                self._refute(
                    entry,
                    f"it calls the model {stored.body.get('model')!r:.100}, and not "
                    f"{self._names[0]!r:.100}; --served-model-name gives the names that it had",
                )
            else:
                self._answered_names.add(str(stored.body.get("model")))
                self._claims[entry.index] = Claim(entry, stored, self._info)
                yield self._claims[entry.index].entry

    def _is_its_name(self, name: str) -> bool:
        self._names = self._names or [name]
        return name in self._names

    async def _judge_answer(self, claim: Claim, result: Result) -> None:
        stored, finding = claim.stored, claim.judge(result)
        # An earlier release's fingerprint cannot be computed here, so only the answer counts.
        is_earlier = stored.has_seeds_as_keys or (stored.numerics or 0) in range(3, NUMERICS)
        is_own = stored.fingerprint == await self._fingerprint(claim)
        if finding and not is_own:
            finding += ". It names another fingerprint: other weights, options or release"
        elif not is_own and not is_earlier:
            finding = (
                "its answer is the model's, but it names another fingerprint than these options'"
            )
        if finding:
            self._refute(result.entry, finding)
        else:
            self.counts.update(["true"] + ["earlier"] * is_earlier, tokens=claim.tokens or 0)

    async def _fingerprint(self, claim: Claim) -> str:
        """The model's fingerprint under the library versions that made a result."""
        libraries = claim.stored.libraries
        if (key := json.dumps(libraries)) not in self._fingerprints:
            outcome = await self._service.engine.call(Command("fingerprint_under", (libraries,)))
            self._fingerprints[key] = outcome.value
        base, adapter = self._fingerprints[key], adapter_of(claim.entry, self._info)
        return with_adapter(base, adapter) if adapter else base

    def _judge_error(self, entry: Entry, is_valid: bool) -> None:
        if is_valid:
            self._refute(entry, "it has an error, but the model answers it; run the batch again")
        else:
            self.counts["errors"] += 1

    def _refute(self, entry: Entry, finding: str) -> None:
        self.counts["false"] += 1
        self._report(f"line {entry.line}, custom_id {json.dumps(entry.custom_id)}: {finding}")
