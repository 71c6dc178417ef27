"""`samebits audit`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..util.terminal import counted
from .flags import EngineFlags, ModelName, ModelNames, engine_config


def audit(
    model: ModelName,
    /,
    *,
    input_file: Annotated[Path | None, Parameter(alias="-i")] = None,
    output_file: Annotated[Path | None, Parameter(alias="-o")] = None,
    rollouts: Path | None = None,
    checkpoints: Annotated[tuple[Path, ...], Parameter(consume_multiple=True, negative=())] = (),
    served_model_name: ModelNames = (),
    engine: EngineFlags = None,
) -> None:
    """Check that a batch's results, or rollouts, came from this model. Exits with 1 if one did not,
    or if none could be checked.

    Parameters
    ----------
    input_file
        The requests that run-batch was given.
    output_file
        The results that it wrote. They are only read.
    rollouts
        A file of rollouts, in place of a batch. Each of their segments must be confirmed.
    checkpoints
        The folders of later weights, in order, for the segments that those made.
    served_model_name
        Names that results may give the model. Default: any one name.
    """
    from tqdm import tqdm

    config = engine_config(engine)
    if rollouts and not (input_file or output_file):
        from ..rollouts.audit import audit_rollouts

        counts = audit_rollouts(model, config, rollouts, checkpoints, tqdm.write)
        print(
            f"Confirmed: {counted(counts['true'], 'segment')}, of {counts['tokens']} tokens. Not "
            f"confirmed: {counts['false']}. Of other weights or options: {counts['unchecked']}."
        )
        sys.exit(1 if counts["false"] or counts["unchecked"] else 0)
    if not (input_file and output_file) or rollouts or checkpoints:
        raise ValueError("give --input-file and --output-file, or --rollouts and any --checkpoints")

    from ..batch import audit  # the other commands should not wait for a web framework

    counts = audit.audit(model, config, input_file, output_file, tqdm.write, served_model_name)
    if counts["earlier"]:
        print(f"{counts['earlier']} results are an earlier release's, with unchecked fingerprints.")
    print(
        f"Confirmed: {counts['true']} results, of {counts['tokens']} tokens. "
        f"Not confirmed: {counts['false']}. Errors, which claim no answer: {counts['errors']}."
    )
    sys.exit(0 if counts["true"] and not counts["false"] else 1)
