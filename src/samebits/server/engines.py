"""What the server needs of the engines behind a model."""

from collections import abc
from collections.abc import AsyncIterator
from typing import Protocol

from prometheus_client import Metric

from ..intake.checked import Checked, ModelInfo
from ..worker.messages import Command, Delta


class Engines(Protocol):
    """The engines behind a server: one engine process, or a cluster."""

    @property
    def outage(self) -> str | None:
        """Why no engine is up, if none is."""

    async def submit(
        self, job: str, requests: abc.Sequence[Checked], arrived: float
    ) -> AsyncIterator[list[Delta]]:
        """Submit a job, and return its deltas once every request is accepted.

        The caller must `release` the job.
        """

    def release(self, job: str) -> None:
        """Abort whatever is left of a job."""

    async def command(self, command: Command) -> ModelInfo:
        """Send a command to every engine, and return the model's info after it."""

    async def collect_metrics(self) -> list[Metric]: ...
