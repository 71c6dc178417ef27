"""A Serve replica with one engine, which keeps its own process so that Ray never slows a step."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from ..config import EngineConfig
from ..loading.model import find_checkpoint
from ..storage.snapshots import Snapshot
from ..util.errors import EngineError, RequestError
from ..util.logs import log_to_stderr
from ..worker.client import DEAD, EngineClient
from ..worker.messages import Command, Delta, Outcome, Ready, join
from .launch import launcher_for
from .messages import Assignment, SnapshotRef, Update, Version
from .resources import within_share

log = logging.getLogger(__name__)

# A message through Serve costs milliseconds of CPU, so a busy replica sends several tokens in each.
UPDATES_A_SECOND = 100
LONGEST_PAUSE = 0.1
LOST = "A snapshot was lost (%s); computing its prompt again"


class Replica:
    async def __init__(  # type: ignore[misc]
        self, model: str, config: EngineConfig, name: str, weights: int
    ) -> None:
        log_to_stderr()
        context, replica_context = ray.get_runtime_context(), serve.get_replica_context()
        [node] = [x for x in ray.nodes() if x["NodeID"] == context.get_node_id()]
        cores = context.get_assigned_resources().get("CPU", 0)
        if group := ray.util.get_current_placement_group():  # it has a bundle for each rank
            cores = group.bundle_specs[0]["CPU"]
            nodes = list(ray.util.placement_group_table(group)["bundles_to_node_id"].values())
            if set(nodes) != {node["NodeID"]}:
                own = node["NodeManagerAddress"]
                config = replace(config, rank_launcher=launcher_for(nodes, own), master_addr=own)
        config = within_share(config, cores, node["Resources"], weights // config.ranks)
        self._labels = {
            "role": replica_context.deployment,
            "replica": replica_context.replica_id.unique_id,
        }
        if config.trace_file:
            config = replace(
                config, trace_file=".".join([config.trace_file, *self._labels.values()])
            )
        self._engine = EngineClient(find_checkpoint(model, config), config, name)
        self._engine.listen(on_death=_exit)
        self._engine.metrics.describe(
            "samebits:replica_info",
            "Where the engine runs",
            node=node["NodeManagerAddress"],
            pid=self._engine.pid,
            threads=config.threads,
        )
        self._room, self._waiting = config.swap_space * 2**30, 0
        self._admitted, self._catching_up = asyncio.Event(), asyncio.Lock()
        self._fingerprint = self._engine.info.fingerprint  # before any update

    def __del__(self) -> None:
        if engine := getattr(self, "_engine", None):
            engine.close()

    async def check_health(self) -> None:
        if outage := self._engine.outage:
            raise RuntimeError(outage)

    async def record_replica_metadata(self) -> dict[str, str]:
        return {"fingerprint": self._fingerprint}

    async def describe(self) -> tuple[Ready, str]:
        return Ready(self._engine.info, self._engine.config), self._fingerprint

    async def command(self, command: Command, known: Version) -> Outcome:
        # A failure to catch up is judged afterwards, since this very update may mend the replica.
        try:
            await self._catch_up(known)
        except EngineError as error:
            behind: EngineError | None = error
        else:
            behind = None
        try:
            info = await self._engine.command(command)
        except (RequestError, EngineError) as error:
            return Outcome(self._engine.info, error)
        is_whole_update = command.name == "update_weights" and info.updates == info.updates[-1:]
        return Outcome(info, None if is_whole_update else behind)

    async def metrics(self) -> tuple[dict[str, str], list[Any]]:
        return self._labels, await self._engine.collect_metrics()

    async def run(self, assignment: Assignment) -> AsyncIterator[Update]:
        """Run an assignment, and yield its updates.

        Serve cancels this when the ingress lets go, which aborts the assignment.
        """
        arrived = time.monotonic() - assignment.age
        try:
            async with contextlib.AsyncExitStack() as until_admitted:
                resume = assignment.resume
                if assignment.snapshot_ref:
                    await until_admitted.enter_async_context(
                        self._room_for(assignment.snapshot_ref)
                    )
                    resume = replace(resume, snapshot=await _unpack(assignment.snapshot_ref))
                try:
                    if assignment.version:
                        await self._catch_up(assignment.version)
                    batches = await self._engine.submit(
                        assignment.id, [assignment.request], arrived, resume, self._pause
                    )
                except (RequestError, EngineError) as error:
                    yield Update([], error=error)
                    return
                del resume  # while it is mapped, the object store can neither spill nor evict it
                yield Update([])
                async for batch in batches:
                    await until_admitted.aclose()
                    yield await _pack(join(batch))
        finally:
            self._engine.release(assignment.id)

    async def _catch_up(self, version: Version) -> None:
        """Repeat the updates and loads that were made before this replica came up."""
        engine = self._engine
        async with self._catching_up:
            with contextlib.suppress(RequestError):  # a folder has gone
                if engine.info.base_fingerprint != version.base_fingerprint:
                    for folder in version.updates:
                        await engine.command(Command("update_weights", (folder,)))
                for name, named in version.adapters.items():
                    if engine.info.named_adapters.get(name) != named:
                        await engine.command(Command("load_adapter", (name, named.path)))
            has_adapters = version.adapters.items() <= engine.info.named_adapters.items()
            if engine.info.base_fingerprint != version.base_fingerprint or not has_adapters:
                raise EngineError(
                    "a replica cannot get the cluster's weights or adapter, since their folder has "
                    "changed or is not on its node; update or load them again"
                )

    def _pause(self) -> float:
        return min(self._engine.open_jobs / UPDATES_A_SECOND, LONGEST_PAUSE)

    @contextlib.asynccontextmanager
    async def _room_for(self, snapshot_ref: SnapshotRef) -> AsyncIterator[None]:
        """Wait until a snapshot fits.

        Snapshots awaiting admission take at most `swap_space`, and the rest stay in Ray's store.
        """
        while self._waiting and self._waiting + snapshot_ref.size > self._room:
            self._admitted.clear()
            await self._admitted.wait()
        self._waiting += snapshot_ref.size
        try:
            yield
        finally:
            self._waiting -= snapshot_ref.size
            self._admitted.set()


async def _pack(deltas: list[Delta]) -> Update:
    if not (snapshot := next((x.snapshot for x in deltas if x.snapshot), None)):
        return Update(deltas)
    deltas = [replace(delta, snapshot=None) for delta in deltas]
    try:
        reference = await asyncio.to_thread(ray.put, snapshot)
    except RayError as error:  # the store is full, and so is the disk that it spills to
        log.warning(LOST, type(error).__name__)
        return Update(deltas)
    return Update(deltas, SnapshotRef(reference, snapshot.bytes))


async def _unpack(snapshot_ref: SnapshotRef) -> Snapshot | None:
    try:
        return await snapshot_ref.reference
    except RayError as error:  # a snapshot is lost with the replica that made it
        log.warning(LOST, type(error).__name__)
        return None


def _exit() -> None:
    """End the process.

    Ray sees a dead actor at once, but needs several health checks to give up on a live one.
    """
    log.error("The replica is ending because %s", DEAD)
    os._exit(1)
