"""Tells an engine that hangs from one that is slow.

A valid step can take any time, so steps are not timed. The engine's process has a pulse, which
beats whenever it makes progress, and its client gives up when the pulse stops.
"""

import asyncio
import contextlib
import ctypes
import logging
import mmap
import os
import resource
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol, runtime_checkable

from ..backends.ranks.group import Group
from ..checkpoints.files import Files
from ..util.process import HANG_VARIABLE, hang_seconds

log = logging.getLogger(__name__)

LOOKS = 20  # how often the pulse is checked within that time
MIN_LOADING_SECONDS = 15.0  # the least patience while loading, since imports have no pulse

Progress = Callable[[], object]  # its value changes whenever the engine makes progress


@runtime_checkable
class CountsTasks(Protocol):
    """A back end that shows progress within a step."""

    def tasks_done(self) -> int: ...


class Pulse:
    """A counter in a file that both processes map. The engine's process increments it."""

    def __init__(self, file: int) -> None:
        self.patience = hang_seconds()
        os.ftruncate(file, size := ctypes.sizeof(ctypes.c_uint64))
        self._beats = ctypes.c_uint64.from_buffer(mmap.mmap(file, size))
        self._resting = False
        self._progress: Progress | None = None

    @property
    def beats(self) -> int:
        return self._beats.value

    def beat(self) -> None:
        self._beats.value += 1

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """Keep beating while the engine waits for work.

        That is no hang, even if slow readers keep jobs open.
        """
        self._resting = True
        try:
            yield
        finally:
            self._resting = False

    def follow(self, progress: Progress) -> None:
        """From now on, beat while resting and whenever `progress` changes."""
        is_first, self._progress = self._progress is None, progress
        if is_first and self.patience:
            threading.Thread(target=self._keep_beating, name="pulse", daemon=True).start()

    def wait_for_load(self, is_done: Callable[[float], bool]) -> bool:
        """Wait for the load, and return False if the pulse stops first.

        `is_done(seconds)` waits for at most that long.
        """
        interval = max(self.patience, MIN_LOADING_SECONDS) / LOOKS
        before, missed = self.beats, 0
        while not is_done(interval):
            before, missed = self.beats, missed + 1 if self.beats == before else 0
            if missed > LOOKS and self.patience:
                return False
        return True

    def _keep_beating(self) -> None:
        done = None
        while self._progress:
            before, done = done, self._progress()
            if self._resting or done != before:
                self.beat()
            time.sleep(min(self.patience / LOOKS, 1))


def loading_progress(checkpoint: Files) -> object:
    """A value that changes while a load progresses: page faults, disk reads, downloaded bytes and
    the ranks' reports.
    """
    usage = resource.getrusage(resource.RUSAGE_SELF)
    own = usage.ru_minflt, usage.ru_majflt, usage.ru_inblock
    return own, checkpoint.downloaded_bytes(), Group.beats


def tasks_of(backend: object) -> Progress:
    return backend.tasks_done if isinstance(backend, CountsTasks) else lambda: 0


def watch(
    pulse: Pulse, needed: Callable[[], bool], on_hang: Callable[[], None]
) -> Callable[[], None]:
    """Call `on_hang` on the running loop, once the pulse has stood still while it was `needed`.

    Returns a function that ends the watch.
    """
    loop, timer = asyncio.get_running_loop(), None

    # Checks are counted in place of seconds, so a machine that wakes from suspension has missed
    # only one.
    def look(before: int, missed: int) -> None:
        nonlocal timer
        beats = pulse.beats
        missed = missed + 1 if beats == before and needed() else 0
        if missed <= LOOKS:
            timer = loop.call_later(pulse.patience / LOOKS, look, beats, missed)
        else:
            message = "The engine has made no progress for %g s (%s), so it is being ended"
            log.error(message, pulse.patience, HANG_VARIABLE)
            on_hang()

    if pulse.patience:
        look(pulse.beats, 0)
    return lambda: timer.cancel() if timer else None
