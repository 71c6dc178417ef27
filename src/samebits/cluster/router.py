"""Plugs a pool's placement into Serve's routing."""

import random
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from . import pool  # Serve pickles this module by value, so state must live in another
from .messages import Assignment

# A rank is passed over when its replica is slow to say how busy it is, and each try waits longer.
FIRST_CHOICE_TRIES = 4


class PoolRouter(RequestRouter):
    def initialize_state(self, **options: Any) -> None:
        self._random, self._state = options["routing"] == "random", pool.STATES[options["role"]]
        self._state.replicas = lambda: list(self.curr_replicas.values())

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request:  # or Serve would ask again without a pause while none can take it
            pending_request.routing_context.should_backoff = True
        if not (assignment := _assignment_of(pending_request)):
            return [candidate_replicas]
        named = {x.replica_id.unique_id: x for x in candidate_replicas if self._state.fits(x)}
        if not named:
            return []
        if self._random:
            ranked = random.sample(list(named), len(named))
        else:
            ranked = self._state.placement.rank(assignment.id, named)
        return [[named[name]] for name in ranked[:1] * FIRST_CHOICE_TRIES + ranked[1:]]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        if assignment := _assignment_of(pending_request):
            self._state.placement.place(assignment.id, replica_id.unique_id)


def _assignment_of(request: PendingRequest | None) -> Assignment | None:
    """The assignment in a pending request, or None.

    It assumes nothing, since a router that raises leaves requests hanging.
    """
    return next((x for x in request.args if isinstance(x, Assignment)), None) if request else None
