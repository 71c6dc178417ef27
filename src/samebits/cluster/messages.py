"""What passes between the ingress and a replica."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..engine.request import ResumeState
from ..intake.checked import Checked, ModelInfo, NamedAdapter
from ..util.errors import EngineError, RequestError
from ..worker.messages import Delta


class SnapshotRef(NamedTuple):
    """A snapshot in Ray's object store. Its bytes never pass through the ingress."""

    reference: Any
    size: int


class Version(NamedTuple):
    """What a replica must have for a request. One that has missed an update can catch up by it."""

    base_fingerprint: str
    updates: tuple[str, ...]
    adapters: dict[str, NamedAdapter]  # the request's own, if it has a named one

    @classmethod
    def of(cls, info: ModelInfo, request: Checked) -> "Version":
        named = {name: x for name, x in info.named_adapters.items() if x.digest == request.adapter}
        return cls(info.base_fingerprint, info.updates, named)


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """As much of one request as one replica is to run."""

    id: str
    request: Checked
    age: float  # seconds since it arrived, as machines share no clock
    resume: ResumeState
    snapshot_ref: SnapshotRef | None
    version: Version | None = None


class Update(NamedTuple):
    """The first has no deltas: it accepts the assignment, or refuses it."""

    deltas: list[Delta]
    snapshot_ref: SnapshotRef | None = None
    error: RequestError | EngineError | None = None
