"""The ingress's handle on the replicas of one role."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RunningReplica

from ..worker.messages import Ready
from .messages import Assignment, Update
from .placement import Placement
from .relay import NoReplica, ReplicaLost

log = logging.getLogger(__name__)

POLL = 0.2  # seconds between checks that a waiting assignment can still get a replica


class PoolState:
    """The state that a pool shares with its router, which Serve constructs separately."""

    def __init__(self) -> None:
        self.replicas: Callable[[], list[RunningReplica]] = list
        self.placement, self.fingerprint = Placement(1, 0), ""
        self._mismatched: set[str] = set()

    def fits(self, replica: RunningReplica) -> bool:
        """Whether a replica has the pool's fingerprint.

        Any other would give other answers, so it gets no work.
        """
        name, theirs = replica.replica_id.unique_id, replica.replica_metadata.get("fingerprint")
        if theirs != self.fingerprint and name not in self._mismatched:
            self._mismatched.add(name)
            message = "Replica %s gets no work: its fingerprint is %s, but the cluster's is %s"
            log.warning(message, name, theirs, self.fingerprint)
        return theirs == self.fingerprint


# Keyed by role; a process has one ingress.
STATES: defaultdict[str, PoolState] = defaultdict(PoolState)


class Pool:
    def __init__(
        self, role: str, handle: DeploymentHandle[Any], ready: Ready, fingerprint: str
    ) -> None:
        """`fingerprint` is that of a replica that has just loaded."""
        self.role, self._state, config = role, STATES[role], ready.config
        remembered = config.num_blocks if config.enable_prefix_caching else None
        self._state.placement = Placement(config.block_size, remembered or 0, ready.info.num_loops)
        self._state.fingerprint = fingerprint
        # Under Serve's gRPC transport, a reference would keep its snapshot for ever.
        self._handle = handle.options(method_name="run", stream=True, _by_reference=True)

    @property
    def up(self) -> int:
        return sum(map(self._state.fits, self._state.replicas()))

    @property
    def replaced(self) -> bool:
        """Whether there are replicas, but all with other fingerprints."""
        replicas = self._state.replicas()
        return bool(replicas) and not any(map(self._state.fits, replicas))

    async def run(self, assignment: Assignment, timeout: float) -> AsyncGenerator[Update]:
        """Run an assignment, and yield its updates.

        Closing the generator aborts it. If no replica is up, this waits `timeout` seconds.
        """
        with self._state.placement.holding(assignment.id, assignment.request):
            # Calls made for one HTTP request would share an id, by which routers tell them apart.
            response: Any = contextvars.Context().run(self._handle.remote, assignment)
            first = asyncio.ensure_future(anext(response))
            try:
                last_up = time.monotonic()
                while not (await asyncio.wait([first], timeout=POLL))[0]:
                    if self.up:
                        last_up = time.monotonic()
                    elif time.monotonic() - last_up > timeout:
                        raise NoReplica
                yield first.result()
                async for update in response:
                    yield update
            except (RayError, RayServeException) as error:
                raise ReplicaLost(type(error).__name__) from error
            finally:
                first.cancel()
                with contextlib.suppress(RayError, RayServeException):  # it was never routed
                    response.cancel()

    async def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """The answer of each replica that is alive."""
        try:
            asked = self._handle.broadcast(method, *arguments)
            answers = await asked.results_async(return_exceptions=True)
        except RayServeException:
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]
