"""Opens what a user names as a model."""

import os
from typing import Any

from .base import Checkpoint, NoConfig
from .files import Files
from .gguf.checkpoint import GgufCheckpoint
from .gguf.finding import choose_file, find_named_file


def open_files(
    model: str | os.PathLike[str],
    revision: str | None = None,
    download_dir: str | None = None,
    overrides: dict[str, Any] | None = None,
    generation_config: str = "auto",
) -> Checkpoint:
    found = find_named_file(model, revision, download_dir)
    if not found:
        try:
            return Checkpoint(model, revision, download_dir, overrides, generation_config)
        except NoConfig:
            files = Files(model, revision, download_dir)
            if not files.ending_in(".gguf") or files.has("adapter_config.json"):
                raise
        found = files, choose_file(files)
    return GgufCheckpoint(os.fspath(model), *found, overrides, generation_config)
