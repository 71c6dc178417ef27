"""Draws traces: a panel for each, and a lane for each request."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..engine.trace import read_trace

BARS = {
    "waiting": "#dddddd",
    "prefill": "#e08214",
    "decode": "#2166ac",
    "accepted drafts": "#1a9850",
}
MARKS = {"cache hit": ("D", "#7b3294"), "preempted": ("X", "#d73027")}


@dataclass
class Lane:
    bars: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    marks: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    waiting_since: float | None = None


def draw_timeline(
    traces: list[Path], output: Path, start: float, end: float | None, lanes: int
) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError('timeline needs matplotlib: pip install ".[plot]"') from None
    panels = [read_lanes(path, start, math.inf if end is None else end) for path in traces]
    heights = [0.8 + 0.3 * min(len(found), lanes) for _, found in panels]
    figure = Figure(figsize=(11, 0.7 + sum(heights)), dpi=110, layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    legend: dict[str, Any] = {}
    for axes, (title, found) in zip(column, panels, strict=True):
        cut = f" (the first {lanes} of {len(found)} requests)" if len(found) > lanes else ""
        axes.set_title(title + cut, loc="left", parse_math=False)
        legend |= _draw(axes, dict(list(found.items())[:lanes]))
    column[-1].set(xlabel="seconds", xlim=(start, end))
    names = [name for name in (*BARS, *MARKS) if name in legend]
    figure.legend(
        [legend[x] for x in names], names, loc="outside lower center", ncols=6, frameon=False
    )
    figure.savefig(output)


def read_lanes(path: Path, start: float, end: float) -> tuple[str, dict[str, Lane]]:
    """A title, and what happened to each request between two times."""
    header, steps = read_trace(path)
    lanes: dict[str, Lane] = defaultdict(Lane)
    zero = None
    try:
        for step in steps:
            zero = step["start"] if zero is None else zero
            if step["end"] - zero >= start and step["start"] - zero <= end:
                _add(lanes, step, zero)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} has a damaged step: {error!r}") from None
    if not lanes:
        raise ValueError(f"{path} has no steps in the time that was asked for")
    return f"{path.name}: chunked prefill {'on' if header.get('chunked_prefill') else 'off'}", lanes


def _add(lanes: dict[str, Lane], step: dict[str, Any], zero: float) -> None:
    began, seconds = step["start"] - zero, step["end"] - step["start"]
    for request, moment in step["arrived"].items():
        lanes[request].waiting_since = moment - zero
    for request in step["preempted"]:
        lanes[request].marks["preempted"].append(began)
        lanes[request].waiting_since = began
    for request in step["reused"]:
        lanes[request].marks["cache hit"].append(began)
    for span in step["spans"]:
        lane = lanes[span["request"]]
        if lane.waiting_since is not None:
            lane.bars["waiting"].append((lane.waiting_since, began - lane.waiting_since))
            lane.waiting_since = None
        lane.bars["accepted drafts" if span["accepted"] else span["kind"]].append((began, seconds))


def _draw(axes: Any, lanes: dict[str, Lane]) -> dict[str, Any]:
    """Draw the lanes, and return one artist of each kind for the legend."""
    drawn = {}
    for row, lane in enumerate(lanes.values()):
        for kind, bars in lane.bars.items():
            # Prefill fills its step. A token is a tick at its step's end, so a stall is a gap.
            if kind in ("waiting", "prefill"):
                look = {"facecolor": BARS[kind], "edgecolor": "white", "linewidth": 0.4}
                drawn[kind] = axes.broken_barh(bars, (row - 0.35, 0.7), **look)
            else:
                ends = [began + seconds for began, seconds in bars]
                drawn[kind] = axes.vlines(ends, row - 0.35, row + 0.35, BARS.get(kind), lw=0.9)
        for kind, times in lane.marks.items():
            marker, colour = MARKS[kind]
            drawn[kind] = axes.scatter(
                times, [row] * len(times), 30, colour, marker=marker, zorder=3
            )
    axes.set_yticks(range(len(lanes)), [name[-24:] for name in lanes], parse_math=False)
    axes.set_ylim(len(lanes) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    return drawn
