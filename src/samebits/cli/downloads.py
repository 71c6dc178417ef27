"""`samebits pull`, `prepare`, `list` and `rm`."""

import json
import os
import sys
from dataclasses import replace
from datetime import datetime
from typing import Annotated

from cyclopts import Parameter

from ..config import EngineConfig
from ..util.terminal import one_line
from ..util.units import gib
from .flags import EngineFlags, ModelName, engine_config, open_llm

DownloadDir = Annotated[
    str | None, Parameter(help="Where Hub files are kept. Default: the Hub client's cache.")
]
PreparedDir = Annotated[str | None, Parameter(help="Where prepared files are kept.")]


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


def prepare(model: ModelName, /, *, engine: EngineFlags = None) -> None:
    """Write a model's weights to a file that later starts map at once, and that processes share.

    The file is about as large as the model. Give the flags that you will run the model with.
    """
    from ..checkpoints.prepared import PreparedFolder

    config = replace(engine_config(engine), map_weights=True)
    with open_llm(model, config):
        latest = PreparedFolder(config.prepared_dir).all()[-1]
    print(f"{model} is prepared, in {gib(latest.bytes)}. `samebits rm --prepared` deletes that.")


def list_downloads(
    *,
    download_dir: DownloadDir = None,
    prepared_dir: PreparedDir = None,
    as_json: Annotated[bool, Parameter(name="--json", negative=(), help="Print JSON.")] = False,
) -> None:
    """List the models that are downloaded, and the prepared files."""
    from ..checkpoints.downloads import EXAMPLE, Downloads
    from ..checkpoints.prepared import PreparedFolder

    fields = ("name", "bytes", "downloaded", "has_weights")
    rows = [{name: getattr(x, name) for name in fields} for x in Downloads(download_dir).all()]
    for x in PreparedFolder(prepared_dir).all():
        described = (x.model, x.bytes, x.path.stat().st_mtime, True)
        rows.append(
            dict(zip(fields, described, strict=True), prepared=str(x.path), options=x.options)
        )
    if as_json:
        return print(json.dumps(rows))
    if not rows:
        return print(f"No model is downloaded. Try `samebits pull {EXAMPLE}`.", file=sys.stderr)
    width = max(len(one_line(row["name"])) for row in rows)
    for row in rows:
        day, note = datetime.fromtimestamp(row["downloaded"]).date(), ""
        if "prepared" in row:
            note = "".join(["  (prepared", *(f", {k}={x}" for k, x in row["options"].items()), ")"])
        elif not row["has_weights"]:
            note = "  (no weights)"
        print(f"{one_line(row['name']):<{width}}  {gib(row['bytes']):>10}  {day}{one_line(note)}")


def rm(
    *model: str,
    prepared: Annotated[bool, Parameter(negative=())] = False,
    download_dir: DownloadDir = None,
    prepared_dir: PreparedDir = None,
) -> None:
    """Delete models, and their prepared files. Other programs share the Hub client's cache.

    Parameters
    ----------
    model
        Names as `samebits list` shows them, or REPO:TYPE. A repository goes with all its files.
        Of a model in a folder of your own, only the prepared files are deleted.
    prepared
        Delete only prepared files: those of the named models, or all.
    """
    from ..checkpoints.downloads import Downloads
    from ..checkpoints.prepared import PreparedFile, PreparedFolder

    if not (model or prepared):
        raise ValueError("name the models to delete, as `samebits list` shows them")
    downloads, files = Downloads(download_dir), PreparedFolder(prepared_dir).all()
    names, doomed = list[str](), list[PreparedFile]() if model else files
    for name in model:  # one wrong name deletes nothing
        sources = {os.path.realpath(name)}
        try:
            names.append((download := downloads.find(name)).name)
            sources |= download.sources
        except ValueError:
            if not any(name == x.model or x.source in sources for x in files):
                raise
        doomed += [x for x in files if name == x.model or x.source in sources]
    for file in {file.path: file for file in doomed}.values():
        file.path.unlink(missing_ok=True)
        print(
            f"Deleted the prepared file of {one_line(file.model)}, which frees {gib(file.bytes)}."
        )
    if prepared and not doomed:
        print("There is no such prepared file.", file=sys.stderr)
    for name in () if prepared else dict.fromkeys(names):
        print(f"Deleted {one_line(name)}, which frees {gib(downloads.remove(name))}.")
