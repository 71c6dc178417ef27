"""One stay of a model in memory, from the request that needs it to its unloading."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from ...intake.abilities import Abilities
from ...intake.seeds import Seeds
from ...util.cancellation import to_daemon_thread
from ...util.process import release_garbage
from ...worker.service import Service
from ..api.served import Served
from ..engines import Engines
from ..errors import ApiError
from ..handler import Handler
from .options import Listed

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class HostedModel:
    """What lasts from one stay of a model to the next."""

    listed: Listed  # with the model's share of the cache
    abilities: Abilities
    bytes: int
    seeds: Seeds = field(init=False)  # or an engine's seed would give the same samples again
    loads: int = 0
    loss: str | None = None  # why the model must not load again

    def __post_init__(self) -> None:
        self.seeds = Seeds(self.listed.config.seed)

    @property
    def name(self) -> str:
        return self.listed.names[0]


class Stay:
    def __init__(self, model: HostedModel) -> None:
        self.model, self.users, self.last_used = model, 0, time.monotonic()
        self.handler: Handler | None = None  # set while the model is loaded
        self.is_retired = False  # it ends once its users have left
        self.is_kept = False  # an admin has changed the model, which a new load would undo
        self._service: Service | None = None
        self._settled, self._changed = asyncio.Event(), asyncio.Event()
        self._failure = "its loading was stopped"

    @property
    def is_loading(self) -> bool:
        """Whether the model is loading, or waits for room to load."""
        return not self._settled.is_set()

    async def use(self, cleanup: ExitStack) -> Handler:
        limit = self.model.listed.options.max_num_queued_reqs
        if self.is_loading and self.users >= limit:
            raise ApiError(503, f"the model is loading, and {limit} requests wait for it already")
        self.users += 1
        cleanup.callback(self._leave)
        await self._settled.wait()
        if not self.handler:
            raise ApiError(503, f"the model {self.model.name!r} did not load: {self._failure}")
        return self.handler

    def retire(self) -> None:
        self.is_retired = True
        self.wake()

    def wake(self) -> None:
        """Make the stay look again at what it waits for."""
        self._changed.set()

    async def run(
        self, has_room: Callable[[], bool], new_handler: Callable[[Served, Engines], Handler]
    ) -> None:
        """Wait for room, load the model, and unload it once it is retired or has been idle."""
        while not has_room():
            await self._next_change()
        if self.users or not self.is_retired:
            await self._load(new_handler)
        self._settled.set()
        while self.handler and (self.users or not self.is_retired):
            if (seconds := self._seconds_to_stay()) is not None and seconds <= 0:
                break
            await self._next_change(seconds)
        was_loaded, self.handler, self.is_retired = bool(self.handler), None, True
        await to_daemon_thread(self.close)
        if was_loaded:
            log.info("Unloaded %s", self.model.name)
        self._service = None
        release_garbage()  # the tokenizer is in cycles

    def close(self) -> None:
        if self._service:
            self._service.close()

    async def _load(self, new_handler: Callable[[Served, Engines], Handler]) -> None:
        model, (source, config, options, _), began = self.model, self.model.listed, time.monotonic()
        log.info("Loading %s", model.name)
        try:
            self._service = service = await to_daemon_thread(Service, source, config, model.name)
            service.engine.listen(self._mourn)
            served = Served.of(service, options)
        except Exception as error:
            is_expected = isinstance(error, ValueError | OSError)
            log.error("Cannot load %s: %s", model.name, error, exc_info=not is_expected)
            self._failure = str(error) if is_expected else "see the server's log"
            return
        served.intake.seeds, model.abilities = model.seeds, Abilities.of(served.intake)
        self.handler, self.last_used = new_handler(served, service.engine), time.monotonic()
        model.loads += 1
        log.info("Loaded %s in %.1f s", model.name, self.last_used - began)

    def _mourn(self) -> None:
        name = self.model.name
        if self.is_kept:
            self.model.loss = (
                f"the engine of {name!r} has died with an admin's changes, and a new one would "
                "answer without them; restart the server"
            )
        log.error(self.model.loss or f"The engine of {name} has died; it loads again on demand")
        self.retire()

    def _leave(self) -> None:
        self.users -= 1
        self.last_used = time.monotonic()
        self.wake()

    def _seconds_to_stay(self) -> float | None:
        """How long the model stays loaded if no request comes. None is for ever."""
        if self.users or self.is_kept or (idle := self.model.listed.idle_seconds) is None:
            return None
        return self.last_used + idle - time.monotonic()

    async def _next_change(self, seconds: float | None = None) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
