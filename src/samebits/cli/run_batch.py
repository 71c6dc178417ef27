"""`samebits run-batch`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..server.options import ServerOptions
from .flags import EngineFlags, ModelName, ModelNames, engine_config


def run_batch(
    model: ModelName,
    /,
    *,
    input_file: Annotated[Path, Parameter(alias="-i")],
    output_file: Annotated[Path, Parameter(alias="-o")],
    served_model_name: ModelNames = (),
    engine: EngineFlags = None,
) -> None:
    """Answer a file in OpenAI's batch format. The same command resumes a run that was cut short.

    Parameters
    ----------
    input_file
        One request a line.
    output_file
        One result a line, in the same order.
    served_model_name
        Names that requests may use for the model. Default: MODEL.
    """
    from ..batch import run  # the other commands should not wait for a web framework

    options = ServerOptions(served_model_name=list(served_model_name))
    run.run_batch(model, engine_config(engine), options, input_file, output_file)
