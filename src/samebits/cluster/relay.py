"""Carries each prompt to its end, over as many replicas as it takes.

Only the request, with its noise key, and each choice's tokens and depths outlive a replica. A
hand-over from prefill and a failover are the same resumption, with and without a snapshot.
"""

import asyncio
import contextlib
import logging
import time
from collections import abc
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import Protocol

from ..engine.request import ResumeState
from ..intake.checked import Checked, ModelInfo
from ..server.errors import ApiError
from ..worker.messages import Delta
from .messages import Assignment, Update, Version

log = logging.getLogger(__name__)

MAX_FAILOVERS = 3  # a prompt that itself kills engines must not go round the whole cluster
REPLICA_TIMEOUT = 120.0  # seconds to wait for Ray to bring up a decode replica, when there is none
SHARE = 64  # the most sequences of one job on each replica, so that other jobs find room
STOPPING = "the server is stopping"


class ReplicaLost(Exception):
    pass


class NoReplica(Exception):
    pass


class Replicas(Protocol):
    role: str

    @property
    def up(self) -> int:
        """How many replicas can take work."""

    def run(self, assignment: Assignment, timeout: float) -> AsyncGenerator[Update]:
        """Run an assignment on a replica. May raise `ReplicaLost` or `NoReplica`."""


class Relay:
    def __init__(self, decode: Replicas, prefill: Replicas | None, threshold: int) -> None:
        self._decode, self._prefill, self._threshold = decode, prefill, threshold
        self._tasks: dict[str, list[asyncio.Task[None]]] = {}
        self._draining = False
        self.info: ModelInfo | None = None  # as of the latest command

    @property
    def outage(self) -> str | None:
        if self._draining:
            return STOPPING
        return None if self._decode.up else "no replica is up"

    async def drain(self) -> None:
        """Refuse new jobs, and wait for the open ones."""
        self._draining = True
        while self._tasks:
            await asyncio.sleep(0.1)

    async def wait_until_idle(self) -> None:
        """Wait until no prompt could need a replica again.

        Clients may still be reading their output.
        """
        while carrying := [x for tasks in self._tasks.values() for x in tasks if not x.done()]:
            await asyncio.wait(carrying)

    async def submit(
        self, job: str, requests: abc.Sequence[Checked], arrived: float
    ) -> AsyncIterator[list[Delta]]:
        """Submit a job, and return its deltas once its first requests are accepted.

        The caller must `release` the job.
        """
        if self._draining:
            raise ApiError(503, STOPPING)
        at_once = max(SHARE * max(self._decode.up, 1) // requests[0].choices, 1)
        room = asyncio.Semaphore(at_once)
        inbox = asyncio.Queue[list[Delta] | Exception | None]()
        accepted = [asyncio.Event() for _ in requests]
        errors: list[Exception] = []

        async def pump(prompt: int) -> None:
            try:
                async with room:
                    async for batch in self._carry(f"{job}-{prompt}", requests[prompt], arrived):
                        accepted[prompt].set()
                        inbox.put_nowait([replace(delta, prompt=prompt) for delta in batch])
                inbox.put_nowait(None)
            except Exception as error:
                errors.append(error)
                inbox.put_nowait(error)
                for event in accepted:
                    event.set()

        async def batches() -> AsyncIterator[list[Delta]]:
            for _ in requests:
                while (item := await inbox.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item

        self._tasks[job] = [asyncio.create_task(pump(prompt)) for prompt in range(len(requests))]
        for event in accepted[:at_once]:
            await event.wait()
        if errors:
            raise errors[0]
        return batches()

    def release(self, job: str) -> None:
        for task in self._tasks.pop(job, ()):
            task.cancel()

    async def _carry(
        self, name: str, request: Checked, arrived: float
    ) -> AsyncIterator[list[Delta]]:
        history: list[list[tuple[int, int]]] = [[] for _ in range(request.choices)]
        prefill = self._prefill if len(request.tokens) >= self._threshold else None
        unfinished, failovers, snapshot_ref = len(history), 0, None
        version = Version.of(self.info, request) if self.info else None
        while unfinished:
            pool = prefill if prefill and prefill.up and not any(history) else self._decode
            assignment = Assignment(
                id=f"{name}-{failovers}",
                request=request,
                age=time.monotonic() - arrived,
                resume=ResumeState(history=tuple(map(list, history)), prefill_only=pool is prefill),
                # A choice with no token yet needs the prompt's logits, which no snapshot holds.
                snapshot_ref=snapshot_ref if all(history) else None,
                version=version,
            )
            try:
                timeout = 0 if pool is prefill else REPLICA_TIMEOUT
                async with contextlib.aclosing(pool.run(assignment, timeout)) as updates:
                    async for update in updates:
                        if update.error:
                            raise update.error
                        for delta in update.deltas:
                            pairs = zip(delta.token_ids, delta.exit_loops, strict=True)
                            history[delta.choice] += pairs
                            if delta.finish_reason:
                                unfinished -= 1
                        snapshot_ref = update.snapshot_ref or snapshot_ref
                        yield update.deltas
            except NoReplica:
                if pool is not prefill:
                    raise ApiError(
                        503, f"no replica came up within {REPLICA_TIMEOUT:.0f} s"
                    ) from None
                prefill = None
            except ReplicaLost as cause:
                failovers += 1
                log.warning("%s lost its %s replica (%s)", name, pool.role, cause)
                if unfinished and failovers > MAX_FAILOVERS:
                    raise ApiError(
                        500, f"{failovers} replicas in turn failed on this request ({cause})"
                    ) from None
