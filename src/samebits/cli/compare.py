"""`samebits compare`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from .episodes import AsJson
from .flags import EngineFlags, ModelName, engine_config


def compare(
    model: ModelName,
    /,
    *,
    input_file: Annotated[Path, Parameter(alias="-i")],
    against: str | None = None,
    against_quantization: Literal["int8", "int4", "none"] | None = None,
    against_input: Path | None = None,
    samples: int | None = None,
    score: str | None = None,
    pattern: str | None = None,
    progress_file: Path | None = None,
    html: Path | None = None,
    fail_if_worse: Annotated[bool, Parameter(negative=())] = False,
    as_json: AsJson = False,
    engine: EngineFlags = None,
) -> None:
    """Answer the same items before and after a change, under the same noise, and say what it did.

    Parameters
    ----------
    input_file
        Requests in the batch format. A line may have an `expected` answer.
    against
        Another model.
    against_quantization
        The same model in another precision.
    against_input
        Other requests, with the same custom_ids.
    samples
        Samples of each item. Default: its own n.
    score
        exact, choice, or a function of the answer and `expected`, as FILE.py:NAME or MODULE:NAME.
    pattern
        A regular expression. Its last match, or that match's group, is compared with `expected`.
    progress_file
        Keep the answers here, for later comparisons. Default: a file that is kept only to resume.
    html
        Also write a page with plots, and the answers side by side.
    fail_if_worse
        Exit with 1 if the second side scores lower by more than noise, or alone fails an item.
    """
    from ..comparison import page, run, summary

    if html:
        page.check_target(html)
    comparison = run.compare(
        model,
        input_file,
        against=against,
        against_quantization=against_quantization,
        against_input=against_input,
        samples=samples,
        score=score,
        pattern=pattern,
        progress_file=progress_file,
        **vars(engine_config(engine)),
    )
    print(
        json.dumps(comparison.as_json())
        if as_json
        else "\n".join(summary.terminal_lines(comparison))
    )
    if html:
        html.write_text(page.render(comparison), "utf-8", "backslashreplace")
    if fail_if_worse and not comparison.difference:
        raise ValueError("--fail-if-worse needs scores, and no item has one")
    sys.exit(1 if fail_if_worse and comparison.is_worse else 0)
