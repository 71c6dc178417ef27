"""What the routes need of a server's models."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from prometheus_client import Metric

from ...config import EngineConfig
from ...intake.abilities import Abilities
from ...journal.recorder import Recorder
from ...journal.stored import Store
from ..api.served import Served
from ..deadline import Deadline
from ..engines import Engines
from ..errors import ApiError
from ..handler import Handler
from ..options import ServerOptions


class Card(NamedTuple):
    """A name that requests may ask for."""

    name: str
    parent: str | None  # an adapter's model
    abilities: Abilities
    is_loaded: bool


class Catalog(ABC):
    def __init__(self, options: ServerOptions, config: EngineConfig) -> None:
        self.options, self.open_requests = options, 0
        # The store outlives any one model, so it has its own connection to the record.
        self._recorder = Recorder("", config) if config.record else None
        self.store = Store(self._recorder)
        self._deadline, self._started = Deadline(), asyncio.Event()
        self._fault: str | None = None  # why the start has failed

    @property
    def status(self) -> str:
        if self._deadline.when is not None:
            return "draining"
        return "ready" if self._started.is_set() and not self._fault else "loading"

    @property
    def outage(self) -> str | None:
        """Why no request can be answered, although the server is ready."""
        return None

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Start, and then go on until a fault that must end the server, which is raised."""
        try:
            await self._start()
        except Exception as error:
            self._fault = f"the server has failed to start: {error}"
            raise
        finally:
            self._started.set()
        on_ready()
        await self._watch()

    async def handler_for(
        self, name: str | None, cleanup: ExitStack, changes: bool = False
    ) -> Handler:
        """The handler of a model, once that model is loaded. It stays loaded until `cleanup`.

        `changes` says that the caller will change the model, so that unloading it would be a loss.
        """
        if self.status == "draining":
            raise ApiError(503, "the server is stopping")
        limit = self.options.max_num_queued_reqs
        if self.status == "loading" and self.open_requests >= limit:
            raise ApiError(503, f"the server is loading, and {limit} requests wait already")
        self.open_requests += 1
        cleanup.callback(self._close_request)
        async with self._deadline.applied():
            await self._until_started()
            return await self._handler_for(name, cleanup, changes)

    async def cards(self) -> list[Card]:
        async with self._deadline.applied():
            await self._until_started()
        if self.outage:
            raise ApiError(503, self.outage)
        return self._cards()

    def drain(self, seconds: float) -> float:
        """Refuse new requests, and end the open ones after so long. Returns that time."""
        self._deadline.set(when := asyncio.get_running_loop().time() + seconds)
        return when

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()

    @abstractmethod
    def owner_of(self, name: str) -> str | None:
        """The first name of the model that this name or adapter belongs to, if any."""

    @abstractmethod
    async def collect_metrics(self) -> list[Metric]: ...

    @abstractmethod
    async def _start(self) -> None: ...

    @abstractmethod
    async def _watch(self) -> None: ...

    @abstractmethod
    async def _handler_for(
        self, name: str | None, cleanup: ExitStack, changes: bool
    ) -> Handler: ...

    @abstractmethod
    def _cards(self) -> list[Card]: ...

    def _new_handler(self, served: Served, engines: Engines) -> Handler:
        served.store = self.store
        return Handler(served, engines, served.options.max_num_queued_reqs, self._deadline)

    async def _until_started(self) -> None:
        await self._started.wait()
        if self._fault:
            raise ApiError(503, self._fault)

    def _close_request(self) -> None:
        self.open_requests -= 1


def cards_for(
    names: list[str], model_names: list[str], abilities: Abilities, is_loaded: bool
) -> list[Card]:
    """The cards of one model. The names that are not the model's own are its adapters'."""
    return [Card(x, None if x in model_names else names[0], abilities, is_loaded) for x in names]
