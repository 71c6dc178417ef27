"""A server's only model. It loads at the start, and its death ends the server."""

import asyncio
from contextlib import ExitStack

from prometheus_client import Metric

from ...intake.abilities import Abilities
from ...util.cancellation import to_daemon_thread
from ...util.process import shorten_pauses
from ...worker.client import DEAD
from ...worker.service import Service
from ..api.served import Served
from ..engines import Engines
from ..handler import Handler
from .catalog import Card, Catalog, cards_for
from .options import Listed


class OneModel(Catalog):
    def __init__(self, listed: Listed) -> None:
        super().__init__(listed.options, listed.config)
        self._listed, self._died = listed, asyncio.Event()
        self._service: Service | None = None
        self._handler: Handler | None = None

    def adopt(self, served: Served, engines: Engines) -> None:
        """Serve from engines that run already, such as a cluster's, in place of `run`."""
        self._handler = self._new_handler(served, engines)
        self._started.set()

    @property
    def outage(self) -> str | None:
        return self._handler.engines.outage if self._handler else None

    def owner_of(self, name: str) -> str | None:
        names = self._handler.served.names if self._handler else self._listed.names
        return names[0] if name in names else None

    async def collect_metrics(self) -> list[Metric]:
        return await self._handler.engines.collect_metrics() if self._handler else []

    def close(self) -> None:
        if self._service:
            self._service.close()
        super().close()

    async def _start(self) -> None:
        model, config, options, _ = self._listed
        name = options.served_model_name[0]
        self._service = service = await to_daemon_thread(Service, model, config, name)
        service.engine.listen(self._died.set)
        self.adopt(Served.of(service, options), service.engine)
        shorten_pauses()

    async def _watch(self) -> None:
        await self._died.wait()
        raise OSError(DEAD)

    async def _handler_for(self, name: str | None, cleanup: ExitStack, changes: bool) -> Handler:
        assert self._handler
        self._handler.served.check_name(name)
        return self._handler

    def _cards(self) -> list[Card]:
        assert self._handler
        served = self._handler.served
        return cards_for(served.names, served.model_names, Abilities.of(served.intake), True)
