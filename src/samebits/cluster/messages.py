"""What passes between the ingress and a replica."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..engine.checked import Checked
from ..engine.request import ResumeState
from ..util.errors import EngineError, RequestError
from ..worker.messages import Delta


class SnapshotRef(NamedTuple):
    """A snapshot in Ray's object store. Its bytes never pass through the ingress."""

    reference: Any
    size: int


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """As much of one request as one replica is to run."""

    id: str
    request: Checked
    age: float  # seconds since it arrived, as machines share no clock
    resume: ResumeState
    snapshot_ref: SnapshotRef | None


class Update(NamedTuple):
    """The first has no deltas: it accepts the assignment, or refuses it."""

    deltas: list[Delta]
    snapshot_ref: SnapshotRef | None = None
    error: RequestError | EngineError | None = None
