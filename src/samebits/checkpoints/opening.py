"""Opens what a user names as a model: a folder, a Hub id, a GGUF file or an adapter."""

import os

from ..util import checks
from .checkpoint import Checkpoint, ConfigOptions
from .files import Files
from .folder import FolderCheckpoint
from .gguf.checkpoint import GgufCheckpoint
from .gguf.finding import choose_file, find_named_file

ADAPTER_CONFIG = "adapter_config.json"
BASE_MODEL = "base_model_name_or_path"


def open_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    download_dir: str | None = None,
    options: ConfigOptions = ConfigOptions(),  # noqa: B008
    follows_adapter: bool = True,
) -> Checkpoint:
    """Open a model. A folder that holds only an adapter opens as its base model."""
    if found := find_named_file(model, revision, download_dir):
        return GgufCheckpoint(os.fspath(model), *found, options)
    files = Files(model, revision, download_dir)
    if files.has("config.json"):
        return FolderCheckpoint(files, options)
    if follows_adapter and files.has(ADAPTER_CONFIG):
        return _open_base_model(files, download_dir, options)
    if files.ending_in(".gguf"):
        return GgufCheckpoint(files.name, files, choose_file(files), options)
    raise ValueError(f"{files.name} has no config.json")


def _open_base_model(
    adapter: Files, download_dir: str | None, options: ConfigOptions
) -> Checkpoint:
    settings = adapter.json(ADAPTER_CONFIG)
    base = checks.text(f"{BASE_MODEL} in {ADAPTER_CONFIG}", settings.get(BASE_MODEL))
    revision = None if os.path.isdir(base) else settings.get("revision")
    checkpoint = open_checkpoint(base, revision, download_dir, options, follows_adapter=False)
    checkpoint.adapter = adapter
    return checkpoint
