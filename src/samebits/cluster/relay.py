"""Carries each prompt to its end over as many replicas as it takes.

All that outlives a replica is the order, with its seed, and each choice's tokens and depths. A
hand-over from prefill and a failover are the same resumption, with and without a snapshot.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Protocol

from ..engine.intake import Order
from ..engine.request import Leg
from ..server.errors import ApiError
from ..worker.messages import Delta
from .messages import Job, Update

log = logging.getLogger(__name__)

MOST_FAILOVERS = 3  # a prompt that itself kills engines must not go round the whole cluster
PATIENCE = 120.0  # seconds to wait for Ray to bring up a decode replica, when there is none
STOPPING = "the server is stopping"


class ReplicaLost(Exception):
    pass


class NoReplica(Exception):
    pass


class Replicas(Protocol):
    role: str

    @property
    def up(self) -> bool: ...

    def run(self, job: Job, patience: float) -> AsyncGenerator[Update]:
        """May raise `ReplicaLost` or `NoReplica`."""


class Relay:
    def __init__(self, decode: Replicas, prefill: Replicas | None, threshold: int) -> None:
        self._decode, self._prefill, self._threshold = decode, prefill, threshold
        self._tasks: dict[str, list[asyncio.Task[None]]] = {}
        self._draining = False

    def require(self) -> None:
        if self._draining:
            raise ApiError(503, STOPPING)
        if not self._decode.up:
            raise ApiError(503, "no replica is up")

    async def drain(self) -> None:
        """Refuse new jobs, and wait for the open ones."""
        self._draining = True
        while self._tasks:
            await asyncio.sleep(0.1)

    async def submit(
        self, job: str, orders: list[Order], arrived: float
    ) -> AsyncIterator[list[Delta]]:
        """Returns once every order is accepted. The caller must `release` the job."""
        if self._draining:
            raise ApiError(503, STOPPING)
        inbox = asyncio.Queue[list[Delta] | Exception | None]()
        accepted = [asyncio.Event() for _ in orders]
        errors: list[Exception] = []

        async def pump(prompt: int) -> None:
            try:
                async for batch in self._carry(f"{job}-{prompt}", orders[prompt], arrived):
                    accepted[prompt].set()
                    inbox.put_nowait([delta._replace(prompt=prompt) for delta in batch])
                inbox.put_nowait(None)
            except Exception as error:
                errors.append(error)
                inbox.put_nowait(error)
                for event in accepted:
                    event.set()

        async def batches() -> AsyncIterator[list[Delta]]:
            for _ in orders:
                while (item := await inbox.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item

        self._tasks[job] = [asyncio.create_task(pump(prompt)) for prompt in range(len(orders))]
        for event in accepted:
            await event.wait()
        if errors:
            raise errors[0]
        return batches()

    def release(self, job: str) -> None:
        for task in self._tasks.pop(job, ()):
            task.cancel()

    async def _carry(self, name: str, order: Order, arrived: float) -> AsyncIterator[list[Delta]]:
        history: list[list[tuple[int, int]]] = [[] for _ in range(order.params.n)]
        prefill = self._prefill if len(order.tokens) >= self._threshold else None
        unfinished, failovers, parcel = len(history), 0, None
        while unfinished:
            pool = prefill if prefill and prefill.up and not any(history) else self._decode
            leg = Leg(tuple(map(list, history)), prefill_only=pool is prefill)
            # A choice with no token yet needs the prompt's logits, which no snapshot holds.
            usable = parcel if all(history) else None
            job = Job(f"{name}-{failovers}", order, time.monotonic() - arrived, leg, usable)
            try:
                patience = 0 if pool is prefill else PATIENCE
                async with contextlib.aclosing(pool.run(job, patience)) as updates:
                    async for update in updates:
                        if update.refusal:
                            raise ApiError(400, update.refusal)
                        for delta in update.deltas:
                            pairs = zip(delta.token_ids, delta.exit_loops, strict=True)
                            history[delta.choice] += pairs
                            unfinished -= delta.finish_reason is not None
                        parcel = update.parcel or parcel
                        yield update.deltas
            except NoReplica:
                if pool is not prefill:
                    raise ApiError(503, f"no replica came up within {PATIENCE:.0f} s") from None
                prefill = None
            except ReplicaLost as cause:
                failovers += 1
                log.warning("%s lost its %s replica (%s)", name, pool.role, cause)
                if unfinished and failovers > MOST_FAILOVERS:
                    raise ApiError(
                        500, f"{failovers} replicas in turn failed on this request ({cause})"
                    ) from None
