"""The deployment that speaks HTTP: the server's own routes, in front of pools of replicas."""

import asyncio
import logging
from typing import Any

from prometheus_client import Metric
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from ..config import EngineConfig
from ..intake.checked import ModelInfo
from ..intake.processor import Processor
from ..journal.recorder import Recorder
from ..loading.fingerprint import take_input_identity
from ..loading.model import find_checkpoint
from ..server.api.served import Served
from ..server.app import create_app
from ..server.errors import ApiError
from ..server.hosting.one import OneModel
from ..server.hosting.options import Listed
from ..server.options import ServerOptions
from ..util.logs import log_to_stderr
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

    async def collect_metrics(self) -> list[Metric]:
        """Every replica's series, told apart by their labels."""
        pools = await asyncio.gather(*(x.ask_all("metrics") for x in self._pools.values()))
        labelled = [(x, labels) for pool in pools for labels, families in pool for x in families]
        for family, labels in labelled:
            family.samples = [x._replace(labels=x.labels | labels) for x in family.samples]
        return [family for family, _ in labelled]


class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        model: str,
        config: EngineConfig,
        options: ServerOptions,
        threshold: int,
        handles: dict[str, DeploymentHandle[Any]],
    ) -> None:
        log_to_stderr(options.log_format)
        checkpoint = find_checkpoint(model, config)
        processor = Processor(checkpoint, config)
        recorder = Recorder.open(model, checkpoint, config)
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
        self._cluster = Cluster(self._pools, threshold, ready.info)
        self._catalog = OneModel(Listed(model, config, options))
        self._catalog.adopt(served, self._cluster)
        self._app = create_app(self._catalog)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def drain(self) -> None:
        self._catalog.drain(self._catalog.options.shutdown_timeout)
        await self._cluster.drain()

    async def check_health(self) -> None:
        """Fail if all replicas have another fingerprint.

        The restarted ingress then adopts theirs.
        """
        if self._pools["decode"].replaced:
            raise RuntimeError("every replica has another fingerprint than this ingress")
