"""`samebits pull`, `list` and `rm`."""

import json
import sys
from datetime import datetime
from typing import Annotated

from cyclopts import Parameter

from ..config import EngineConfig
from ..util.terminal import one_line
from ..util.units import gib

DownloadDir = Annotated[
    str | None, Parameter(help="Where Hub files are kept. Default: the Hub client's cache.")
]


def pull(model: str, /, *, revision: str | None = None, download_dir: DownloadDir = None) -> None:
    """Download a model, so that it loads offline. One that cannot run here is refused first.

    Parameters
    ----------
    model
        A Hub id, or a GGUF model as REPO:TYPE or REPO/FILE.gguf.
    revision
        A branch, tag or commit.
    """
    from ..loading.survey import survey
    from ..util import host
    from ..weights.lora import weights_file

    found = survey(model, EngineConfig(revision=revision, download_dir=download_dir))
    checkpoint, need, free = found.loader.checkpoint, found.footprint.least, host.free_memory()
    if not (checkpoint.origin.on_hub or checkpoint.adapter):
        raise ValueError(f"{model} is on this machine already, and is not a Hub id")
    if need > free:
        advice = found.advice_for(free)
        print(f"{model} needs {gib(need)} of memory; {gib(free)} is free{advice}", file=sys.stderr)
    checkpoint.tensors()
    if adapter := checkpoint.adapter:
        adapter.fetch(weights_file(adapter))
    print(f"{model} is downloaded. Its tasks: {', '.join(found.abilities.tasks)}.")


def list_downloads(
    *,
    download_dir: DownloadDir = None,
    as_json: Annotated[bool, Parameter(name="--json", negative=(), help="Print JSON.")] = False,
) -> None:
    """List the models that are downloaded."""
    from ..checkpoints.downloads import EXAMPLE, Downloads

    downloads = Downloads(download_dir).all()
    if as_json:
        fields = ("name", "bytes", "downloaded", "has_weights")
        print(json.dumps([{name: getattr(x, name) for name in fields} for x in downloads]))
    elif not downloads:
        print(f"No model is downloaded. Try `samebits pull {EXAMPLE}`.", file=sys.stderr)
    else:
        width = max(len(one_line(x.name)) for x in downloads)
        for x in downloads:
            day = datetime.fromtimestamp(x.downloaded).date()
            note = "" if x.has_weights else "  (no weights)"
            print(f"{one_line(x.name):<{width}}  {gib(x.bytes):>10}  {day}{note}")


def rm(*model: str, download_dir: DownloadDir = None) -> None:
    """Delete models from the Hub client's cache, which other programs share.

    Parameters
    ----------
    model
        Names as `samebits list` shows them, or REPO:TYPE. A repository goes with all its files.
    """
    from ..checkpoints.downloads import Downloads

    if not model:
        raise ValueError("name the models to delete, as `samebits list` shows them")
    downloads = Downloads(download_dir)
    names = [downloads.find(name).name for name in model]  # one wrong name deletes nothing
    for name in dict.fromkeys(names):
        print(f"Deleted {one_line(name)}, which frees {gib(downloads.remove(name))}.")
