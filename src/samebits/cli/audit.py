"""`samebits audit`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from .flags import EngineFlags, ModelName, ModelNames, engine_config


def audit(
    model: ModelName,
    /,
    *,
    input_file: Annotated[Path, Parameter(alias="-i")],
    output_file: Annotated[Path, Parameter(alias="-o")],
    served_model_name: ModelNames = (),
    engine: EngineFlags = None,
) -> None:
    """Check that a batch's results came from this model. Exits with 1 if one did not, or if none
    could be checked.

    Parameters
    ----------
    input_file
        The requests that run-batch was given.
    output_file
        The results that it wrote. They are only read.
    served_model_name
        Names that results may give the model. Default: any one name.
    """
    from tqdm import tqdm

    from ..batch import audit  # the other commands should not wait for a web framework

    config = engine_config(engine)
    counts = audit.audit(model, config, input_file, output_file, tqdm.write, served_model_name)
    if counts["earlier"]:
        print(f"{counts['earlier']} results are an earlier release's, with unchecked fingerprints.")
    print(
        f"Confirmed: {counts['true']} results, of {counts['tokens']} tokens. "
        f"Not confirmed: {counts['false']}. Errors, which claim no answer: {counts['errors']}."
    )
    sys.exit(0 if counts["true"] and not counts["false"] else 1)
