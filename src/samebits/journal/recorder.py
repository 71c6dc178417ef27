"""Writes a running model's steps and events. A record that fails is reported, and stops nothing."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from sqlite3 import Connection
from typing import Self

from ..checkpoints.checkpoint import Checkpoint
from ..config import EngineConfig
from ..intake.checked import CheckedRequest, ModelInfo
from ..loading.model import pinned
from .database import Database, RecordError
from .deleting import make_room
from .describing import describe_origin, describe_setup
from .redaction import redacted, without_keys
from .steps import Setup, Step
from .transcripts import transcript
from .writing import add_event, add_step, fork_noise

log = logging.getLogger(__name__)

REPORT_SECONDS = 60  # the least time between two log lines about the same trouble
RECENT_INFOS = 16  # an output may be collected some updates after it ended


class Recorder:
    """Any thread may call it."""

    def __init__(self, model: str, config: EngineConfig) -> None:
        assert config.record
        self.database = Database.create(config.record, config.record_bytes)
        self._model, self._config = model, config
        self._infos = deque[ModelInfo](maxlen=RECENT_INFOS)
        self._adapter_fingerprints: set[str] = set()  # of adapters that requests have brought
        # For a server, whose event loop must not wait for the disk.
        self.thread = ThreadPoolExecutor(1, "recorder")
        self._reported: dict[str, float] = {}
        self.lost = self._noted_lost = 0  # writes that failed, and how many the record knows of

    @classmethod
    def open(
        cls, model: str | os.PathLike[str], checkpoint: Checkpoint, config: EngineConfig
    ) -> Self | None:
        """The recorder that the options ask for, if any."""
        return cls(*pinned(model, checkpoint, config)) if config.record else None

    def note(self, info: ModelInfo) -> None:
        """Follow the model's info. Its start and each later change become events."""
        before = self._infos[-1] if self._infos else None
        if info == before:
            return
        self._infos.append(info)
        if not before:
            self._add_event("start", model=self._model, fingerprint=info.fingerprint)
        elif before.fingerprint != info.fingerprint:
            is_adapter = before.base_fingerprint == info.base_fingerprint
            kind = "update_adapter" if is_adapter else "update_weights"
            self._add_event(kind, fingerprint=info.fingerprint, folders=info.updates)
        known = before.named_adapters if before else {}
        for name in known.keys() - info.named_adapters.keys():
            self._add_event("unload_adapter", name=name)
        for name, (path, digest) in info.named_adapters.items() - known.items():
            fingerprint = info.fingerprint_with(digest)
            self._add_event("load_adapter", name=name, path=path, fingerprint=fingerprint)

    def setup_of(self, request: CheckedRequest, fingerprint: str | None) -> Setup:
        """The setup that answered a request under this fingerprint."""
        infos = list(self._infos)[::-1]
        matching = [x for x in infos if x.fingerprint_with(request.adapter) == fingerprint] or infos
        setups = (describe_setup(info, request) for info in matching)
        # An adapter's name may have been unloaded while the request ran.
        setup = next((x for x in setups if x.adapter or not request.adapter), None)
        setup = setup or describe_setup(matching[0], request)
        if request.lora_request and setup.fingerprint not in self._adapter_fingerprints:
            self._adapter_fingerprints.add(setup.fingerprint)
            name, path = request.lora_request.lora_name, setup.adapter
            self._add_event("load_adapter", name=name, path=path, fingerprint=setup.fingerprint)
        return replace(setup, **describe_origin(self._model, self._config, matching[0]))

    def record(self, step: Step, session: str | None = None, keys: Collection[str] = ()) -> None:
        """Write a step. It has reached the operating system when this returns."""
        step = redacted(step, keys)
        if step.is_redacted:
            self._report("A request spells an API key, so its record has no key and cannot replay")
        self.write(lambda connection: add_step(connection, step, without_keys(session, keys)))

    def with_fork_noise(
        self, request: CheckedRequest, session: str | None = None
    ) -> CheckedRequest:
        """The request with the original episode's noise, if it runs on from a fork.

        A request that brings a noise key, or another seed than the original's, keeps its own.
        """
        if not request.source or request.params.noise_key is not None:
            return request
        text = transcript({"text": ""} | request.source.given)
        try:
            with self.database.reading() as connection:
                noise = fork_noise(connection, text, session)
        except RecordError:
            return request  # the request's own write reports it
        if not noise or request.params.seed not in (None, noise.seed):
            return request
        params = replace(request.params, noise_key=noise.key, noise_offset=noise.offset)
        return replace(request, params=params, seed=params.seed, noise_key=noise.key)

    def write(self, work: Callable[[Connection], None]) -> bool:
        """Do some work in a transaction, within the size limit. Returns whether that succeeded."""
        try:
            with self.database.writing() as connection:
                if (lost := self.lost) > self._noted_lost:
                    add_event(connection, "lost", writes=lost - self._noted_lost)
                work(connection)
                deleted = make_room(connection, self._config.record_bytes)
            self._noted_lost = lost
        except RecordError as error:
            self.lost += 1
            self._report("Cannot record (%s); %d writes are lost so far", error, self.lost)
            return False
        if deleted:
            self._report("The record has reached record_bytes, so its oldest episodes are deleted")
        return True

    def close(self) -> None:
        self.thread.shutdown()
        self.database.close()

    def _add_event(self, kind: str, **details: object) -> None:
        self.write(lambda connection: add_event(connection, kind, **details))

    def _report(self, message: str, *values: object) -> None:
        if time.monotonic() >= self._reported.get(message, 0):
            self._reported[message] = time.monotonic() + REPORT_SECONDS
            log.warning(message, *values)
