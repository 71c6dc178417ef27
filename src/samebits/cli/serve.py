"""`samebits serve`."""

from typing import Annotated

from cyclopts import Parameter

from ..config import EngineConfig
from ..server.options import ServerOptions
from .flags import EngineFlags, ModelName

ServerFlags = Annotated[
    ServerOptions | None, Parameter(name="*", group="Server", negative=(), consume_multiple=True)
]


def serve(model: ModelName, /, *, server: ServerFlags = None, engine: EngineFlags = None) -> None:
    """Serve a model over OpenAI's API."""
    from ..server import run  # the other commands should not wait for a web framework

    run.serve(model, engine or EngineConfig(), server or ServerOptions())
