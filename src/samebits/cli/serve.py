"""`samebits serve`."""

from typing import Annotated

from cyclopts import Parameter

from ..cluster.options import ClusterOptions
from ..server.options import ServerOptions
from .flags import EngineFlags, ModelName, engine_config

ServerFlags = Annotated[
    ServerOptions | None, Parameter(name="*", group="Server", negative=(), consume_multiple=True)
]
ClusterFlags = Annotated[ClusterOptions | None, Parameter(name="*", group="Cluster", negative=())]


def serve(
    model: ModelName,
    /,
    *,
    server: ServerFlags = None,
    cluster: ClusterFlags = None,
    engine: EngineFlags = None,
) -> None:
    """Serve a model over OpenAI's API."""
    # The other commands should not wait for a web framework.
    from ..cluster.run import serve as serve_cluster
    from ..server.run import serve as serve_alone

    config, server = engine_config(engine), server or ServerOptions()
    if cluster:
        serve_cluster(model, config, server, cluster)
    else:
        serve_alone(model, config, server)
