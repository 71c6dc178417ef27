"""A result as a batch's output holds it, from this release or an earlier one."""

import json
import re
from datetime import datetime
from typing import Any

from ..loading.fingerprint import library_versions

RUN_VERSION = 1  # of a result's `run` object, which 0.1.0 and 0.2.0 did not write
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)


def describe_run(engine_seed: int | None, time: datetime | None) -> dict[str, Any]:
    """What a result depends on, besides its request and the model. Only a chat template that reads
    the clock gives it a time.
    """
    run = {"version": RUN_VERSION, "libraries": library_versions(), "engine_seed": engine_seed}
    return run | ({"time": time.isoformat()} if time else {})


class StoredResult:
    """Constructing it raises one of MALFORMED for a line that is no result."""

    def __init__(self, line: str | bytes) -> None:
        record = json.loads(line)
        response = record.get("response") or {}
        self.custom_id, self.status = record["custom_id"], response.get("status_code")
        self.body: dict[str, Any] = dict(response.get("body") or {})
        self.failed = bool(record.get("error"))
        if not self.failed and not self.body:
            raise ValueError("it has neither an answer nor an error")
        self.fingerprint = str(self.body.get("system_fingerprint"))
        self.run: dict[str, Any] = dict(record.get("run") or {})
        self.libraries = {str(k): str(x) for k, x in self.run.get("libraries", {}).items()}
        self.time = self._time()

    @property
    def is_consistent(self) -> bool:
        """Whether its error, its status and its body agree that it failed, or that it did not."""
        is_error_body = self.body.keys() <= {"type", "error"}
        return self.failed == (self.status != 200) == is_error_body

    @property
    def numerics(self) -> int | None:
        """The numerics version that its fingerprint names. Those of 0.1.0 name none."""
        match = re.fullmatch(r"(?:n(\d{1,9})-)?[0-9a-f]{32}", self.fingerprint)
        return int(match[1] or 1) if match else None

    @property
    def has_seeds_as_keys(self) -> bool:
        """Before numerics version 3, a seed was itself the noise key."""
        return self.numerics in (1, 2) and not self.run

    def choices(self) -> list[dict[str, Any]]:
        """Its generated answers. A pooled result has none."""
        return choices_in(self.body)

    def noise_key(self, choice: int) -> Any:
        return self.choices()[choice].get("seed" if self.has_seeds_as_keys else "noise_key")

    def _time(self) -> datetime | None:
        """What its chat template took for the present. Without a `run`, that was the clock."""
        if self.run:
            return datetime.fromisoformat(self.run["time"]) if "time" in self.run else None
        created = self.body.get("created", self.body.get("created_at"))
        return datetime.fromtimestamp(created) if isinstance(created, int | float) else None


def choices_in(body: dict[str, Any]) -> list[dict[str, Any]]:
    """A reply of Responses or of Messages is its own only choice."""
    choices = body.get("choices", [body] if "seed" in body else [])
    return [x if isinstance(x, dict) else {} for x in choices] if isinstance(choices, list) else []
