"""Changes what an engine answers with: its weights, its adapters, and whether it is awake."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..checkpoints.updates import tensors_in
from ..execution.runner import Runner
from ..util import checks
from ..util.interrupts import HeldInterrupts
from .adapters import LoadedAdapter
from .checked import NamedAdapter
from .core import Engine
from .same_model import require_same_model
from .startup import Loaded

PARTS = ("weights", "kv_cache")  # that sleep and wake


class UpdatableEngine(Engine):
    """An update or a sleep first lets the requests finish. The next step returns their outputs."""

    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded)
        self._runners = [x for x in (loaded.runner, loaded.draft_runner) if x]
        if files := loaded.weights.loader.checkpoint.adapter:
            self.set_default_adapter(self.adapters.read(files))
        for name, path in self.config.named_adapters().items():
            self.load_adapter(name, path)

    @property
    def runner(self) -> Runner:
        return self._executor.runner

    def update_weights(self, weights: Any) -> None:
        with self.turn():
            updates = self.info.updates
            if is_folder := isinstance(weights, str | os.PathLike):
                self.weights.require_trainable()
                folder = os.path.abspath(os.path.expanduser(weights))
                weights = tensors_in(weights)
                require_same_model(folder, self.weights.loader, self.intake, self.config)
            staged = self.weights.stage(weights)
            if is_folder:
                is_whole = len(staged) == len(self.weights.ledger.kinds)
                updates = (folder,) if is_whole else (*(x for x in updates if x != folder), folder)
            self._finish_requests()
            with HeldInterrupts():
                self.reset_prefix_cache()
                identity = self.weights.write(staged)
                if self.disk:
                    self.disk.identity = identity.cache_identity
                self._follow(base_fingerprint=identity.fingerprint, updates=updates)

    def fingerprint_under(self, libraries: dict[str, str]) -> str:
        """The base fingerprint that these weights would have under other library versions."""
        with self.turn():
            return self.weights.fingerprint(libraries)

    def sleep(self, level: int = 1) -> None:
        """Free the cache, and at level 2 the weights too."""
        checks.integer("level", level, 1, 2)
        with self.turn():
            self._finish_requests()
            with HeldInterrupts():
                self.reset_prefix_cache()
                if drafter := self._executor.drafter:
                    drafter.forget_all()
                for runner in self._runners:
                    states = [] if runner.states is None else [runner.states]
                    runner.backend.discard([*runner.caches.values(), *states])
                if level == 2:
                    self.weights.discard()
                self.asleep = set(PARTS)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Discarded weights that no update brings are read again before the next step."""
        tags = checks.items("tags", PARTS if tags is None else tags)
        for tag in tags:
            checks.one_of("each of tags", tag, PARTS)
        with self.turn():
            self.asleep.difference_update(tags)

    def set_default_adapter(self, loaded: LoadedAdapter | None) -> None:
        with self.turn():
            self.adapters.held.pop(None, None)
            if loaded:
                self.adapters.held[None] = loaded.adapter
            self._follow(adapter=loaded.digest if loaded else None)

    def load_adapter(self, name: str, path: str) -> None:
        """Requests that have begun keep whatever had that name."""
        with self.turn():
            digest, self.adapters.held[name] = self.adapters.read(path)
            named = NamedAdapter(os.path.abspath(path) if os.path.isdir(path) else path, digest)
            self._follow(named_adapters=self.info.named_adapters | {name: named})

    def unload_adapter(self, name: str) -> None:
        with self.turn():
            self.adapters.held.pop(name, None)
            kept = {own: x for own, x in self.info.named_adapters.items() if own != name}
            self._follow(named_adapters=kept)

    def close(self) -> None:
        super().close()
        self._runners = []

    def _finish_requests(self) -> None:
        """Those that came during a sleep have not begun, and need not."""
        while self._scheduler.has_work() and not self.asleep:
            self._advance()

    def _follow(self, **changes: Any) -> None:
        self.intake = self.intake.with_info(replace(self.info, **changes))
        self._snapshots.fingerprint = self.info.base_fingerprint
