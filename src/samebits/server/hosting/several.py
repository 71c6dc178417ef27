"""Models that load on demand, each in an engine process of its own, within one memory budget."""

import asyncio
import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ...loading.survey import Survey, survey
from ...util import host
from ...util.cancellation import to_daemon_thread
from ...util.process import shorten_pauses
from ...util.units import gib
from ..errors import ApiError, unknown_model
from ..handler import Handler
from ..options import ServerOptions
from .catalog import Card, Catalog, cards_for
from .memory import cache_shares, choose_victims
from .options import Listed
from .stay import HostedModel, Stay

log = logging.getLogger(__name__)

DEFAULT_SHARE = 0.8  # of the memory that is free at the start


class SeveralModels(Catalog):
    """Stays get their room in the order of their first requests, so none waits for ever.

    The stays that are not retired always fit the budget together.
    """

    def __init__(self, listed: list[Listed], options: ServerOptions, budget: int | None) -> None:
        super().__init__(options, listed[0].config)
        self._listed, self._budget = listed, budget or int(host.free_memory() * DEFAULT_SHARE)
        self._models: list[HostedModel] = []
        self._stays: dict[Stay, asyncio.Task[None]] = {}  # oldest first

    def owner_of(self, name: str) -> str | None:
        return next((x.name for x in self._models if name in self._names(x)), None)

    async def collect_metrics(self) -> list[Metric]:
        labels = ["model_name"]
        loaded = GaugeMetricFamily("samebits:model_loaded", "1 if a model is loaded", labels=labels)
        loads = CounterMetricFamily("samebits:model_loads", "Loads of a model", labels=labels)
        families: list[Metric] = [loaded, loads]
        for model in self._models:
            loaded.add_metric([model.name], bool(handler := self._loaded(model)))
            loads.add_metric([model.name], model.loads)
            families += await handler.engines.collect_metrics() if handler else []
        return families

    def close(self) -> None:
        for stay in self._stays:
            stay.close()
        super().close()

    async def _start(self) -> None:
        surveys = [await to_daemon_thread(self._survey, listed) for listed in self._listed]
        shares = cache_shares([found.footprint for found in surveys], self._budget)
        for listed, found, cache in zip(self._listed, surveys, shares, strict=True):
            listed = listed._replace(
                model=found.model, config=replace(found.config, max_cache_bytes=cache)
            )
            size = found.footprint.fixed + cache
            self._models.append(HostedModel(listed=listed, abilities=found.abilities, bytes=size))
            shown = listed.names[0], gib(size), gib(self._budget), gib(cache)
            log.info("%s may take %s of %s, with a cache of %s", *shown)
        shorten_pauses()

    def _survey(self, listed: Listed) -> Survey:
        try:
            found = survey(listed.model, listed.config)
            if (least := found.footprint.least) > self._budget:
                raise ValueError(
                    f"it needs {gib(least)}, but the models may take only {gib(self._budget)} "
                    f"(--memory){found.advice_for(self._budget)}"
                )
        except ValueError as error:
            raise ValueError(f"for the model {listed.names[0]!r}: {error}") from None
        return found

    async def _watch(self) -> None:
        await asyncio.Event().wait()  # no model's fault ends the server

    async def _handler_for(self, name: str | None, cleanup: ExitStack, changes: bool) -> Handler:
        if (model := self._find(name)).loss:
            raise ApiError(503, model.loss)
        stay = self._latest(model)
        # A retired stay that has yet to load takes new users too, or two models that do not fit
        # together would load once for each request.
        if not stay or (stay.is_retired and (changes or not stay.is_loading)):
            stay = self._begin_stay(model)
        stay.is_kept |= changes
        return await stay.use(cleanup)

    def _cards(self) -> list[Card]:
        return [
            card
            for x in self._models
            for card in cards_for(
                self._names(x),
                x.listed.options.served_model_name,
                x.abilities,
                bool(self._loaded(x)),
            )
        ]

    def _find(self, name: str | None) -> HostedModel:
        found = [x for x in self._models if not name or name in self._names(x)]
        if len(found) == 1:
            return found[0]
        names = [name for model in self._models for name in self._names(model)]
        if name:
            raise unknown_model(name, names)
        raise ApiError(400, f"the request must name its model: {', '.join(names)}", "model")

    def _names(self, model: HostedModel) -> list[str]:
        return handler.served.names if (handler := self._loaded(model)) else model.listed.names

    def _latest(self, model: HostedModel) -> Stay | None:
        return next((x for x in reversed(self._stays) if x.model is model), None)

    def _loaded(self, model: HostedModel) -> Handler | None:
        return next((x.handler for x in self._stays if x.model is model and x.handler), None)

    def _begin_stay(self, model: HostedModel) -> Stay:
        staying = [x for x in self._stays if not x.is_retired]
        lacking = sum(x.model.bytes for x in staying) + model.bytes - self._budget
        idle_first = sorted(staying, key=lambda x: (bool(x.users), x.last_used))
        victims = choose_victims({x: x.model.bytes for x in idle_first if not x.is_kept}, lacking)
        if victims is None:
            kept = ", ".join(x.model.name for x in staying if x.is_kept)
            message = f"{model.name!r} does not fit beside the models that an admin has changed"
            raise ApiError(503, f"{message}, which stay loaded: {kept}")
        for victim in victims:
            victim.retire()
        stay = Stay(model)
        task = asyncio.create_task(stay.run(partial(self._has_room, stay), self._new_handler))
        task.add_done_callback(partial(self._end_stay, stay))
        self._stays[stay] = task
        return stay

    def _has_room(self, stay: Stay) -> bool:
        """Whether a stay fits beside all earlier ones, and its model's last stay has ended."""
        stays = list(self._stays)
        earlier = [x.model for x in stays[: stays.index(stay)]]
        fits = sum(model.bytes for model in earlier) + stay.model.bytes <= self._budget
        return fits and stay.model not in earlier

    def _end_stay(self, stay: Stay, task: asyncio.Task[None]) -> None:
        if not task.cancelled():  # otherwise the server is ending, and `close` follows
            del self._stays[stay]
            for other in self._stays:
                other.wake()
