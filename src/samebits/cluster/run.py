"""Starts or joins Ray, deploys the application, and takes it down again."""

import contextlib
import logging
import os
import re
import signal
import time
from typing import Any

from ..config import EngineConfig
from ..server.listening import announce, bind, http_url
from ..server.options import ServerOptions
from ..server.run import FAREWELL_SECONDS
from ..util import host
from .options import ClusterOptions

log = logging.getLogger(__name__)

APPLICATION = "samebits"


def serve(model: str, config: EngineConfig, server: ServerOptions, cluster: ClusterOptions) -> None:
    port, local = server.port, cluster.ray_address is None
    if local or not port:
        with bind(server.host, port) as listener:  # so that a taken port shows at once
            port = listener.getsockname()[1]
    if local:  # Ray reads these as it is imported
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray's ports on loopback
        os.environ.setdefault("RAY_worker_niceness", "0")  # or engines yield to everything else
    try:
        import ray.serve
    except ImportError as error:
        raise ValueError(f'replicas need Ray Serve: pip install ".[ray]" ({error})') from None
    from .app import ClusterPlan

    plan = ClusterPlan(model, config, server, cluster)
    cores = max(host.usable_cores(), (config.threads or 0) * cluster.engines * config.ranks)
    local_options: dict[str, Any] = {"num_cpus": cores, "include_dashboard": False} if local else {}
    try:
        ray.init(cluster.ray_address or "local", logging_level=logging.WARNING, **local_options)
    except Exception as error:  # Ray raises nothing narrower
        raise OSError(f"cannot {'start' if local else 'join'} Ray: {error}") from None
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        application, gpus = plan.bind(), ray.cluster_resources().get("GPU", 0)
        if local and plan.config.device == "cuda" and gpus < cluster.engines:
            raise ValueError(f"{cluster.engines} replicas need a GPU each, but there are {gpus:g}")
        _start_proxies(server.host, port)
        cleanup.callback(ray.serve.delete, APPLICATION)
        try:
            ingress = ray.serve.run(application, name=APPLICATION)
        except (RuntimeError, ray.serve.exceptions.RayServeException) as error:
            raise ValueError(cause_of(_deployment_reports() or str(error))) from None
        with contextlib.suppress(KeyboardInterrupt):
            announce(model, http_url(server.host, port))
            while True:
                time.sleep(3600)
        log.info("Stopping, once the open requests have ended")
        # Serve would stop all deployments at once, and strand requests that are between two.
        with contextlib.suppress(TimeoutError, ray.serve.exceptions.RayServeException):
            draining = ingress.broadcast("drain")
            draining.results(
                timeout_s=server.shutdown_timeout + FAREWELL_SECONDS, return_exceptions=True
            )


def cause_of(report: str) -> str:
    """The cause of a failed deployment, from Serve's traceback.

    For a bug, the whole traceback is kept.
    """
    expected = "ValueError|OSError|EngineDied|RayServeException"
    causes = re.findall(rf"^(?:[\w.]+\.)?(?:{expected}): (.+)", report, re.MULTILINE)
    return causes[-1] if causes else report


def _deployment_reports() -> str:
    """The failed deployments' status messages, which hold the causes that Serve's own
    error omits.
    """
    from ray import serve

    application = serve.status().applications.get(APPLICATION)
    deployments = application.deployments.values() if application else ()
    return "\n".join(x.message for x in deployments if x.status == "DEPLOY_FAILED")


def _start_proxies(address: str, port: int) -> None:
    from ray import serve

    serve.start(
        http_options={"host": address, "port": port, "keep_alive_timeout_s": 75},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    # Where Serve was already running, it has kept its own address.
    client = serve.context._get_global_client()
    assert client
    actual = client.http_config
    if (actual.host, actual.port) != (address, port):
        raise ValueError(
            f"Ray Serve already listens on {actual.host}:{actual.port} on this cluster; give that "
            "host and port"
        )
