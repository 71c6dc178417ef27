"""`samebits serve`."""

from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Group, Parameter

from ..cluster.options import ClusterOptions
from ..server.hosting.options import HostingOptions, Listed, is_named, list_models
from ..server.listening import listening
from ..server.options import ServerOptions
from ..util.logs import log_to_stderr
from .flags import EngineFlags, engine_config, json_flag


@dataclass(frozen=True, kw_only=True)
class GivenHosting(HostingOptions):
    models: Annotated[Any, json_flag(dict)] = None


ServerFlags = Annotated[
    ServerOptions | None,
    Parameter(name="*", group=Group("Server", sort_key=1), negative=(), consume_multiple=True),
]
HostingFlags = Annotated[
    GivenHosting | None, Parameter(name="*", group=Group("Several models", sort_key=2), negative=())
]
ClusterFlags = Annotated[
    ClusterOptions | None, Parameter(name="*", group=Group("Cluster", sort_key=4), negative=())
]


def serve(
    *model: str,
    server: ServerFlags = None,
    hosting: HostingFlags = None,
    cluster: ClusterFlags = None,
    engine: EngineFlags = None,
) -> None:
    """Serve models over OpenAI's and Anthropic's APIs, at http://127.0.0.1:8000/v1.

    ```
    samebits serve HuggingFaceTB/SmolLM2-1.7B-Instruct
    samebits serve chat=MODEL embed=MODEL --memory 8G --unload-after 10m
    ```

    Most people need only these flags:

    - `--host 0.0.0.0 --port 8000 --api-key KEY` lets other machines in.
    - `--quantization int4` makes a model smaller and faster.
    - `--max-model-len 8k` limits the context.
    - `--record runs/` keeps every request, for `samebits replay`.
    - `--config FILE.yaml` holds the models and any flags.


    Parameters
    ----------
    model
        A Hub id, a folder or a GGUF file. Several, each as NAME=MODEL, load on demand.
    """
    config, server = engine_config(engine), server or ServerOptions()
    if not (model or (hosting and hosting.models)):
        raise ValueError("give a model, as in `samebits serve HuggingFaceTB/SmolLM2-135M-Instruct`")
    is_on_demand = bool(hosting) or len(model) > 1 or is_named(model[0])
    log_to_stderr(server.log_format)
    # The other commands should not wait for a web framework, and neither should the port.
    if cluster:
        if is_on_demand:
            raise ValueError("a cluster serves one model, which stays loaded")
        from ..cluster.run import serve as serve_cluster

        return serve_cluster(model[0], config, server, cluster)
    options = hosting or HostingOptions()
    listed = list_models(model, config, server, options) if is_on_demand else None
    with listening(server) as listener:
        from ..server import run

        if listed:
            from ..server.hosting.several import SeveralModels

            catalog = SeveralModels(listed, server, options.memory_bytes)
            run.serve(catalog, listener, ", ".join(x.names[0] for x in listed))
        else:
            from ..server.hosting.one import OneModel

            run.serve(
                OneModel(Listed(model[0], config, server.named(model[0]))), listener, model[0]
            )
