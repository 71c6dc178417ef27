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
    """The weights and adapters that a replica must have for a request.

    A replica that missed an update catches up from it.
    """

    base_fingerprint: str
    updates: tuple[str, ...]
    adapters: dict[str, NamedAdapter]  # the request's adapter, if it names one

    @classmethod
    def of(cls, info: ModelInfo, request: Checked) -> "Version":
        named = {name: x for name, x in info.named_adapters.items() if x.digest == request.adapter}
        return cls(info.base_fingerprint, info.updates, named)


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """The part of one request that one replica is to run."""

    id: str
    request: Checked
    age: float  # seconds since it arrived, as machines share no clock
    resume: ResumeState
    snapshot_ref: SnapshotRef | None
    version: Version | None = None


class Update(NamedTuple):
    """A message from a replica. The first has no deltas, and accepts or refuses the assignment."""

    deltas: list[Delta]
    snapshot_ref: SnapshotRef | None = None
    error: RequestError | EngineError | None = None
