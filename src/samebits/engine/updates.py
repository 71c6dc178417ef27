"""Changes what an engine answers with: its weights, its adapters, and whether it is awake."""

import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from ..intake.checked import ModelInfo, NamedAdapter
from ..loading.adapters import LoadedAdapter
from ..loading.same_model import require_same_model
from ..util import checks
from ..util.interrupts import HeldInterrupts
from ..weights.lora import factors_from
from ..weights.transfer import ReceivedTensors
from ..weights.updates import tensors_in

if TYPE_CHECKING:
    from .core import Engine

SLEEPING_PARTS = ("weights", "kv_cache")
# What becomes of open requests: they finish first, end with the tokens that they have, or recompute
# their state and go on.
Running = Literal["wait", "abort", "continue"]


class Updates:
    """An engine's weight updates, sleep and adapters.

    The next step returns the outputs of the requests that an update or a sleep has ended.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine: Engine = weakref.proxy(engine)  # so that a dropped engine is freed at once
        self.asleep: set[str] = set()  # the parts that must be woken before a step
        self.on_change: Callable[[ModelInfo], None] = lambda info: None
        if files := engine.parts.weights.loader.checkpoint.adapter:
            self.set_default_adapter(engine.parts.adapters.read(files))
        for name, path in engine.config.named_adapters().items():
            self.load_adapter(name, path)

    def prepare_step(self) -> None:
        """Refuse a step during a sleep, and read back any weights that were discarded."""
        if self.asleep:
            raise ValueError(
                f"the engine is asleep ({', '.join(sorted(self.asleep))}); call wake_up"
            )
        parts = self._engine.parts
        if parts.weights.discarded and parts.scheduler.has_work():
            parts.weights.restore()

    def update_weights(self, weights: Any, running: Running = "wait") -> None:
        checks.one_of("running", running, get_args(Running))
        engine = self._engine
        with engine.turn() as parts:
            parts.weights.require_trainable()
            folders = engine.info.updates
            if is_folder := isinstance(weights, str | os.PathLike):
                folder = os.path.abspath(os.path.expanduser(weights))
                weights = tensors_in(weights)
                require_same_model(folder, parts.weights.loader, engine.intake, engine.config)
            staged = parts.weights.stage(weights)
            if is_folder:
                is_whole = len(staged) == len(parts.weights.ledger.kinds)
                folders = (folder,) if is_whole else (*(x for x in folders if x != folder), folder)
            self._settle(running)
            with HeldInterrupts():
                engine.restart_requests()
                identity = parts.weights.write(staged)
                parts.offload.identify(identity.fingerprint, identity.cache_identity)
                self._change_info(
                    base_fingerprint=identity.fingerprint,
                    fingerprint_parts=identity.parts,
                    updates=folders,
                )

    def fingerprint_under(self, libraries: dict[str, str]) -> str:
        """The base fingerprint that these weights would have under other library versions."""
        with self._engine.turn() as parts:
            return parts.weights.fingerprint(libraries).value

    def sleep(self, level: int = 1, running: Running = "wait") -> None:
        """Free the cache, and at level 2 the weights too."""
        checks.integer("level", level, 1, 2)
        with self._engine.turn() as parts:
            self._settle(running)
            with HeldInterrupts():
                self._engine.restart_requests()
                parts.executor.discard_caches()
                if level == 2:
                    parts.weights.discard()
                self.asleep = set(SLEEPING_PARTS)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Wake the named parts, or all. The next step reads back weights that no update brought."""
        tags = checks.items("tags", SLEEPING_PARTS if tags is None else tags)
        for tag in tags:
            checks.one_of("each of tags", tag, SLEEPING_PARTS)
        with self._engine.turn():
            self.asleep.difference_update(tags)

    def set_default_adapter(self, loaded: LoadedAdapter | None) -> None:
        with self._engine.turn() as parts:
            parts.adapters.held.pop(None, None)
            if loaded:
                parts.adapters.held[None] = loaded.adapter
            self._change_info(adapter=loaded.digest if loaded else None)

    def load_adapter(self, name: str, source: str | ReceivedTensors) -> None:
        """Load an adapter under a name. Running requests keep the adapter that had the name."""
        with self._engine.turn() as parts:
            if isinstance(source, ReceivedTensors):
                path, loaded = "", parts.adapters.load(factors_from(source))
            else:
                path = os.path.abspath(source) if os.path.isdir(source) else source
                loaded = parts.adapters.read(source)
            named, parts.adapters.held[name] = NamedAdapter(path, loaded.digest), loaded.adapter
            self._change_info(named_adapters=self._engine.info.named_adapters | {name: named})

    def unload_adapter(self, name: str) -> None:
        with self._engine.turn() as parts:
            parts.adapters.held.pop(name, None)
            named = self._engine.info.named_adapters
            self._change_info(named_adapters={x: named[x] for x in named if x != name})

    def _settle(self, running: Running) -> None:
        if running == "wait":
            self._engine.drain()
        elif running == "abort":
            self._engine.interrupt(self._engine.requests.by_id)

    def _change_info(self, **changes: Any) -> None:
        self._engine.intake = self._engine.intake.with_info(replace(self._engine.info, **changes))
        self.on_change(self._engine.info)
