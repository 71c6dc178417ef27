"""The deployment that speaks HTTP: the server's own routes, in front of pools of replicas."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any

from prometheus_client import Metric, generate_latest
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from ..config import EngineConfig
from ..intake.checked import ModelInfo
from ..intake.processor import Processor
from ..journal.recorder import Recorder
from ..journal.stored import Store
from ..loading.fingerprint import take_input_identity
from ..loading.model import find_checkpoint
from ..server.api.common import Served
from ..server.app import create_app
from ..server.errors import ApiError
from ..server.handler import Handler
from ..server.options import ServerOptions
from ..util.process import log_to_stderr
from ..weights.transfer import ReceivedTensors
from ..worker.messages import Command
from .messages import Version
from .pool import Pool
from .relay import Relay

log = logging.getLogger(__name__)


class Cluster(Relay):
    """The server's `Engines`, backed by pools of replicas."""

    def __init__(self, pools: dict[str, Pool], threshold: int, info: ModelInfo) -> None:
        super().__init__(pools["decode"], pools.get("prefill"), threshold)
        self._pools, self.info = pools, info

    async def command(self, command: Command) -> ModelInfo:
        """Send a command to every replica.

        It succeeds if any replica applies it, and the others catch up before their next request.
        """
        # A replica that starts later repeats updates from their folders, and a failover resumes an
        # answer under one set of weights.
        if any(isinstance(argument, ReceivedTensors) for argument in command.arguments):
            raise ApiError(400, "a cluster takes weights and adapters only from folders")
        if command.running != "wait":
            raise ApiError(400, "a cluster's update waits for running requests; /pause aborts them")
        if command.drains:
            await self.wait_until_idle()  # so that no failover meets other weights
        assert self.info
        known = Version(self.info.base_fingerprint, self.info.updates, self.info.named_adapters)
        asked = (pool.ask_all("command", command, known) for pool in self._pools.values())
        outcomes = [outcome for pool in await asyncio.gather(*asked) for outcome in pool]
        if not outcomes:
            raise ApiError(503, "no replica is up")
        if not (obeyed := [outcome.info for outcome in outcomes if not outcome.error]):
            raise outcomes[0].error
        if len(obeyed) < len(outcomes):
            log.warning("%s failed on %d replicas", command.name, len(outcomes) - len(obeyed))
        self.info = obeyed[0]
        return obeyed[0]

    async def render_metrics(self) -> bytes:
        """Every replica's series, told apart by their labels."""
        pools = await asyncio.gather(*(x.ask_all("metrics") for x in self._pools.values()))
        replicas = [replica for pool in pools for replica in pool]
        return await asyncio.to_thread(generate_latest, _Merged(replicas))


@dataclass
class _Merged:
    replicas: list[tuple[dict[str, str], list[Metric]]]

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for labels, families in self.replicas:
            for family in families:
                samples = [x._replace(labels=x.labels | labels) for x in family.samples]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        return list(merged.values())


class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        model: str,
        config: EngineConfig,
        options: ServerOptions,
        threshold: int,
        handles: dict[str, DeploymentHandle[Any]],
    ) -> None:
        log_to_stderr()
        checkpoint = find_checkpoint(model, config)
        processor, recorder = (
            Processor(checkpoint, config),
            Recorder.open(model, checkpoint, config),
        )
        # The first replica to come up sets the cluster's fingerprint.
        asked: Any = handles["decode"].options(method_name="describe").remote()
        ready, fingerprint = await asked
        if take_input_identity(processor) != ready.info.input_identity:
            raise ValueError(
                "the ingress has another tokenizer, chat template or image processing than the "
                "replicas, since their files have changed or differ between nodes"
            )
        self._pools = {
            role: Pool(role, handle, ready, fingerprint) for role, handle in handles.items()
        }
        served = Served(options, ready.info, processor, config, recorder)
        served.store = Store(recorder)
        self._cluster = Cluster(self._pools, threshold, ready.info)
        self._handler = Handler(served, self._cluster, options.max_num_queued_reqs)
        self._app = create_app(self._handler)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def drain(self) -> None:
        timeout = self._handler.served.options.shutdown_timeout
        self._handler.stop_at(asyncio.get_running_loop().time() + timeout)
        await self._cluster.drain()

    async def check_health(self) -> None:
        """Fail if all replicas have another fingerprint.

        The restarted ingress then adopts theirs.
        """
        if self._pools["decode"].replaced:
            raise RuntimeError("every replica has another fingerprint than this ingress")
