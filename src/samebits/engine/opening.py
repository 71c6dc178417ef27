"""A checkpoint and its model as the options describe them. No weights are read."""

import json
import os
from dataclasses import replace
from typing import Any

from ..backends.base import Backend
from ..checkpoints import lora
from ..checkpoints.base import Checkpoint, NoConfig
from ..checkpoints.files import Files
from ..checkpoints.loader import Loader
from ..checkpoints.multimodal import text_config
from ..checkpoints.opening import open_files
from ..checkpoints.pooling import label_names, read_modules
from ..checkpoints.settings import Settings
from ..config import EngineConfig
from ..layers.model import Model
from ..models import find_family
from ..models.assembly import Assembly
from ..text.tokenizer import Tokenizer
from ..util import checks
from .processor import template_source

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


def open_model(
    checkpoint: Checkpoint, backend: Backend, config: EngineConfig, sees: bool = False
) -> Loader[Model]:
    whole = Settings(checkpoint.config)
    assembly = Assembly(whole, find_family(whole), config, sees, _label_tokens(checkpoint))
    return Loader(checkpoint, assembly, backend, config.quantization, config.dtype, not sees)


def _label_tokens(checkpoint: Checkpoint) -> list[int]:
    """The ids of `classifier_from_token`, whose rows of the language model's head classify."""
    if not checkpoint.config.get("classifier_from_token"):
        return []
    tokenizer, names = Tokenizer(checkpoint), label_names(Settings(checkpoint.config))
    if unknown := [name for name in names if not tokenizer.ids_of(name)]:
        checks.refuse("each of classifier_from_token", "a token of the vocabulary", unknown[0])
    return [tokenizer.ids_of(name).pop() for name in names]


def longest_sequence(checkpoint: Checkpoint, model: Model, config: EngineConfig) -> int:
    if config.max_model_len and config.max_model_len > model.max_len:
        limit = f"at most {model.max_len}, the model's context length"
        checks.refuse("max_model_len", limit, config.max_model_len)
    trained = None if model.unembedding else read_modules(checkpoint).max_length
    return config.max_model_len or min(trained or model.max_len, model.max_len)


def end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer, model: Model) -> frozenset[int]:
    """Every end token that any file declares."""
    found = tokenizer.ids_of(tokenizer.named.get("eos_token", ""), *model.extra_eos)
    for config in (checkpoint.config, text_config(checkpoint.config), checkpoint.generation_config):
        if (declared := config.get("eos_token_id")) is not None:
            listed = declared if isinstance(declared, list) else [declared]
            found.update(checks.token_ids("eos_token_id", listed))
    return frozenset(found)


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
