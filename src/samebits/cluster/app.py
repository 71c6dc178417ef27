"""Builds the Serve application. `build` is the entry point for `serve run` and KubeRay."""

from dataclasses import replace
from typing import Any

import ray
from ray import serve

from ..backends.cpu.backend import CpuBackend
from ..config import EngineConfig
from ..loading.model import find_checkpoint, pinned, resolve
from ..loading.speculation import for_prefill_only
from ..server.options import ServerOptions
from ..util import checks, host
from ..util.fields import take_fields
from ..vllm_options.server import SERVER
from ..vllm_options.table import annotations
from .ingress import Ingress
from .options import PREFILL_THRESHOLD, ClusterOptions
from .replica import Replica
from .resources import Node, choose_device, placement
from .router import PoolRouter

COMMON: dict[str, Any] = {
    "health_check_period_s": 2,  # a dead replica is replaced only once a check has noticed
    "graceful_shutdown_wait_loop_s": 0.5,
    "max_constructor_retry_count": 3,
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


def build(args: dict[str, Any]) -> serve.Application:
    """Build the Serve application.

    `args` holds `model`, and any flags of `samebits serve` without their dashes.
    """
    given = {name.replace("-", "_"): x for name, x in args.items()}
    model = checks.text("model", given.pop("model", None))
    if foreign := given.keys() & {"host", "port", "ray_address"}:
        raise ValueError(
            f"{min(foreign)} is a setting of Ray Serve, and cannot be set in the application"
        )
    known = annotations(ServerOptions) | annotations(ClusterOptions) | annotations(EngineConfig)
    given = SERVER.sift(given, known)
    server = ServerOptions(**take_fields(ServerOptions, given))
    cluster = ClusterOptions(**take_fields(ClusterOptions, given))
    config = EngineConfig(**take_fields(EngineConfig, given))
    return ClusterPlan(model, config, server, cluster).bind()


class ClusterPlan:
    """A checked cluster configuration.

    Constructing it checks all that needs neither Ray nor the weights.
    """

    def __init__(
        self, model: str, config: EngineConfig, server: ServerOptions, cluster: ClusterOptions
    ) -> None:
        if server.uds or server.ssl_certfile:
            raise ValueError("a cluster has neither TLS nor a Unix socket; put a proxy in front")
        if config.rank_launcher:
            raise ValueError("Ray places a cluster's ranks, so it takes no rank_launcher")
        if config.device == "cuda" and config.cpu_only:
            raise ValueError(f'device="cuda" is not available: {config.cpu_only}')
        checkpoint = find_checkpoint(model, config)
        backend = CpuBackend(1, config.pack_weights)
        processor, loader, config, longest = resolve(checkpoint, config, backend)
        self._model, config = pinned(model, checkpoint, config)
        # Left unset, max_model_len would follow each replica's cache, and answers could differ.
        threshold = min(config.long_prefill_token_threshold, longest)
        config = replace(config, max_model_len=longest, long_prefill_token_threshold=threshold)
        config = replace(config, tokenizer_revision=processor.commit)
        keys: Any = {"api_key": server.keys(), "admin_api_key": server.admin_keys()}
        self._server = replace(server.named(model), **keys)  # other nodes lack the environment
        self.config, self._cluster, self._weights = config, cluster, loader.bytes

    def bind(self) -> serve.Application:
        cluster, server, nodes = self._cluster, self._server, _nodes()
        self.config = config = choose_device(self.config, nodes)
        common: dict[str, Any] = COMMON | {"graceful_shutdown_timeout_s": server.shutdown_timeout}

        def pool(role: str, count: int, pool_config: EngineConfig) -> serve.Application:
            state = {"role": role, "routing": cluster.routing}
            router = {"request_router_class": PoolRouter, "request_router_kwargs": state}
            return serve.deployment(
                name=role,
                num_replicas=count,
                **placement(config, cluster.engines, nodes),
                max_ongoing_requests=server.max_num_queued_reqs,  # the engine does the queueing
                request_router_config=router,
                **common,
            )(Replica).bind(self._model, pool_config, server.served_model_name[0], self._weights)

        pools = {"decode": pool("decode", cluster.replicas, config)}
        if cluster.prefill_replicas:
            pools["prefill"] = pool("prefill", cluster.prefill_replicas, for_prefill_only(config))
        threshold = cluster.prefill_threshold or PREFILL_THRESHOLD
        return serve.deployment(
            name="ingress",
            ray_actor_options={"num_cpus": 0},
            # Above the routes' own limit, so that overload gets its 503 and probes their answer.
            max_ongoing_requests=2 * server.max_num_queued_reqs + 64,
            **common,
        )(serve.ingress()(Ingress)).bind(self._model, config, server, threshold, pools)


def _nodes() -> list[Node]:
    if not ray.is_initialized():  # `serve run` builds the application before it starts Ray
        return [{"CPU": host.usable_cores()}]
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
