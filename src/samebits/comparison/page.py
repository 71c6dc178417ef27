"""A comparison as one HTML page, which needs no other file and runs no script."""

import base64
import importlib.util
import io
import os
import statistics
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from .results import Comparison
from .summary import by_interest, difference_text, findings, outcome_of

COLOUR = "#2166ac"


def check_target(path: Path) -> None:
    """Raise before the work, rather than after it, if the page could not be written."""
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError('a page needs Matplotlib: pip install ".[compare]"')
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}")


def render(comparison: Comparison) -> str:
    source = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    return jinja2.Template(source, autoescape=True).render(
        comparison=comparison,
        findings=list(findings(comparison)),
        plots=list(_plots(comparison)),
        items=by_interest(comparison),
        outcome_of=outcome_of,
        difference_text=difference_text,
        zip=zip,
    )


def _plots(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Each plot's title, and its picture as a data: URL. No plot shows any user's text."""
    results = comparison.results
    if difference := comparison.difference:
        axes = _axes("B's score less A's", "items")
        axes.hist([item.gain for item in results if item.scores], 17, color=COLOUR)
        axes.axvspan(difference.low, difference.high, color="#e08214", alpha=0.3)
        axes.axvline(difference.mean, color="#b35806")
        yield "Each item's change in score, with the mean and its interval", _url(axes)
    differences = (sample.first_difference for item in results for sample in item.samples)
    if places := [found["token"] for found in differences if found]:
        axes = _axes("token of the answer", "samples")
        axes.hist(places, min(max(places) + 1, 40), range=(-0.5, max(places) + 0.5), color=COLOUR)
        yield "Where the answers first differ", _url(axes)
    if longest := max(len(item.kl) for item in results):
        axes = _axes("token of A's answer", "nats")
        means = [
            statistics.fmean(x.kl[at] for x in results if at < len(x.kl)) for at in range(longest)
        ]
        axes.plot(means, ".-", color=COLOUR)
        axes.set_ylim(bottom=0)
        yield "The mean KL divergence at each position", _url(axes)


def _axes(across: str, up: str) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(4.2, 2.6), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _url(axes: Any) -> str:
    axes.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
