"""`samebits timeline`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..util import checks


def timeline(
    *traces: Path,
    output: Annotated[Path, Parameter(alias="-o")],
    start: float = 0.0,
    end: float | None = None,
    lanes: int = 40,
) -> None:
    """Draw a lane for each request in a trace, and a panel for each trace.

    Parameters
    ----------
    traces
        Files that --trace-file wrote.
    output
        The picture: .png, .svg or .pdf.
    start
        Seconds after the first step at which to begin.
    end
        Seconds after the first step at which to stop.
    lanes
        Most requests in a panel.
    """
    checks.integer("the number of traces", len(traces), 1, 16)
    checks.integer("lanes", lanes, 1, 400)
    checks.one_of("the output's ending", output.suffix.lower(), [".png", ".svg", ".pdf"])
    from ..tools.timeline import draw_timeline

    draw_timeline(list(traces), output, start, end, lanes)
