"""What passes between the ingress and a replica."""

from typing import Any, NamedTuple

from ..engine.intake import Order
from ..engine.request import Leg
from ..worker.messages import Delta


class Parcel(NamedTuple):
    """A snapshot in Ray's object store. Its bytes never pass through the ingress."""

    reference: Any
    size: int


class Job(NamedTuple):
    """One leg of one prompt."""

    id: str
    order: Order
    age: float  # seconds since it arrived, as machines share no clock
    leg: Leg
    parcel: Parcel | None


class Update(NamedTuple):
    """The first has no deltas: it accepts the job, or refuses it."""

    deltas: list[Delta]
    parcel: Parcel | None = None
    refusal: str | None = None
