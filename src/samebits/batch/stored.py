"""A result as a batch's output holds it, from this release or an earlier one."""

import json
import re
from datetime import datetime
from typing import Any

from ..loading.fingerprint import library_versions

RUN_VERSION = 1  # the version of a result's `run` object; 0.1.0 and 0.2.0 wrote none
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)


def describe_run(engine_seed: int | None, time: datetime | None) -> dict[str, Any]:
    """The `run` object: what a result depends on, besides its request and the model.

    It has a time only if the chat template reads the clock.
    """
    run = {"version": RUN_VERSION, "libraries": library_versions(), "engine_seed": engine_seed}
    return run | ({"time": time.isoformat()} if time else {})


class StoredResult:
    """One parsed line of an output.

    Constructing it raises one of `MALFORMED` for a line that is no result.
    """

    def __init__(self, line: str | bytes) -> None:
        record = json.loads(line)
        response = record.get("response") or {}
        self.custom_id, self.status = record["custom_id"], response.get("status_code")
        self.body: dict[str, Any] = dict(response.get("body") or {})
        self.failed = bool(record.get("error"))
        if not self.failed and not self.body:
            raise ValueError("the result has neither an answer nor an error")
        self.fingerprint = str(self.body.get("system_fingerprint"))
        self.run: dict[str, Any] = dict(record.get("run") or {})
        self.libraries = {str(k): str(x) for k, x in self.run.get("libraries", {}).items()}
        self.time = self._time()

    @property
    def is_consistent(self) -> bool:
        """Whether the result's error, status and body agree on whether it failed."""
        is_error_body = self.body.keys() <= {"type", "error"}
        return self.failed == (self.status != 200) == is_error_body

    @property
    def numerics(self) -> int | None:
        """The numerics version in the result's fingerprint.

        Release 0.1.0 named none, and counts as 1.
        """
        match = re.fullmatch(r"(?:n(\d{1,9})-)?[0-9a-f]{32}", self.fingerprint)
        return int(match[1] or 1) if match else None

    @property
    def has_seeds_as_keys(self) -> bool:
        """Whether the result is from before numerics version 3, when a seed was itself the noise
        key.
        """
        return self.numerics in (1, 2) and not self.run

    def choices(self) -> list[dict[str, Any]]:
        """The result's generated answers. A pooled result has none."""
        return choices_in(self.body)

    def noise_key(self, choice: int) -> Any:
        return self.choices()[choice].get("seed" if self.has_seeds_as_keys else "noise_key")

    def _time(self) -> datetime | None:
        """The time that the chat template saw.

        Without a `run`, that is the reply's own timestamp.
        """
        if self.run:
            return datetime.fromisoformat(self.run["time"]) if "time" in self.run else None
        created = self.body.get("created", self.body.get("created_at"))
        return datetime.fromtimestamp(created) if isinstance(created, int | float) else None


def choices_in(body: dict[str, Any]) -> list[dict[str, Any]]:
    """A reply's choices. A Responses or Messages reply counts as its own single choice."""
    choices = body.get("choices", [body] if "seed" in body else [])
    return [x if isinstance(x, dict) else {} for x in choices] if isinstance(choices, list) else []
