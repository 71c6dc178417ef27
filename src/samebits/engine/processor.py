"""A checkpoint as the options describe it, and what turns its inputs into tokens and tiles."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..chat.template import ChatTemplate
from ..checkpoints import lora
from ..checkpoints.base import Checkpoint, NoConfig
from ..checkpoints.files import Files
from ..checkpoints.opening import open_files
from ..config import EngineConfig
from ..media.tilers import read_tiler
from ..text.tokenizer import Tokenizer
from ..util import checks
from ..util.files import read_text

BASE = "base_model_name_or_path"


def open_checkpoint(model: str | os.PathLike[str], config: EngineConfig) -> Checkpoint:
    """A folder that holds only an adapter opens as its base model."""
    options = config.download_dir, config.hf_overrides, config.generation_config
    try:
        return open_files(model, config.revision, *options)
    except NoConfig:
        files = Files(model, config.revision, config.download_dir)
        if not files.has(lora.CONFIG):
            raise
    settings = files.json(lora.CONFIG)
    base = checks.text(f"{BASE} in {lora.CONFIG}", settings.get(BASE))
    revision = None if os.path.isdir(base) else settings.get("revision")
    checkpoint = open_files(base, revision, *options)
    checkpoint.adapter = files
    return checkpoint


class Processor:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        files: Files = checkpoint
        if checkpoint.adapter and checkpoint.adapter.has("tokenizer.json"):
            files = checkpoint.adapter
        if config.tokenizer is not None and config.tokenizer != checkpoint.name:
            files = Files(config.tokenizer, download_dir=config.download_dir)
        self.tokenizer = Tokenizer(files)
        if files is not checkpoint and not self.tokenizer.present:
            raise ValueError(f"the tokenizer {files.name} has no tokenizer.json")
        self.template = ChatTemplate(files, self.tokenizer, template_source(config))
        self.tiler = (
            read_tiler(checkpoint, config.mm_processor_kwargs) if config.most_images else None
        )


def portable(config: EngineConfig) -> EngineConfig:
    """The same options for a process on another node, which has another working directory."""
    paths = {"tokenizer": config.tokenizer, "download_dir": config.download_dir}
    if config.generation_config not in ("auto", "vllm"):
        paths["generation_config"] = config.generation_config
    folders: dict[str, Any] = {
        name: os.path.abspath(path) for name, path in paths.items() if path and os.path.isdir(path)
    }
    adapters = [
        json.dumps({"name": name, "path": os.path.abspath(path) if os.path.isdir(path) else path})
        for name, path in config.named_adapters().items()
    ]
    return replace(
        config, lora_modules=adapters or None, chat_template=template_source(config), **folders
    )


def template_source(config: EngineConfig) -> str | None:
    given = config.chat_template
    return given if given is None or "{{" in given or "{%" in given else read_text(Path(given))
