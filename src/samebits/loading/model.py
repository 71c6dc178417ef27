"""A checkpoint and its model as the options describe them. No weights are read."""

import json
import logging
import os
from dataclasses import replace
from typing import Any, NamedTuple

from ..backends.base import Backend
from ..checkpoints.checkpoint import Checkpoint, ConfigOptions
from ..checkpoints.config.multimodal import text_config
from ..checkpoints.config.pooling import label_names, read_modules
from ..checkpoints.config.settings import Settings
from ..checkpoints.opening import open_checkpoint
from ..config import EngineConfig
from ..intake.processor import Processor, template_source
from ..layers.model import Model
from ..models import find_family
from ..text.tokenizer import Tokenizer
from ..util import checks
from ..weights.loader import Loader
from .assembly import Assembly

log = logging.getLogger(__name__)

ENCODER_BUDGET = 512  # more rows gain nothing, and their activations leave the CPU's cache


class ResolvedModel(NamedTuple):
    """What follows from a checkpoint's small files and the options."""

    processor: Processor
    loader: Loader[Model]
    config: EngineConfig  # with the options changed that this model overrules
    longest: int  # the most tokens in a sequence


def find_checkpoint(model: str | os.PathLike[str], config: EngineConfig) -> Checkpoint:
    return open_checkpoint(model, config.revision, config.download_dir, config_options(config))


def config_options(config: EngineConfig) -> ConfigOptions:
    return ConfigOptions(
        config.hf_overrides,
        config.generation_config,
        config.override_generation_config,
        (config.mmproj or True) if config.max_images else False,
    )


def resolve(checkpoint: Checkpoint, config: EngineConfig, backend: Backend) -> ResolvedModel:
    """Check the options against the model, without reading its weights."""
    processor = Processor(checkpoint, config)
    loader = open_model(checkpoint, backend, config, with_vision=processor.tiler is not None)
    longest = _longest_sequence(checkpoint, loader.dry_model, config)
    config = _resolve_loops(loader.dry_model, config)
    if not loader.dry_model.causal:
        config = _resolve_for_encoder(config, longest)
    elif loader.dry_model.has_two_way_prompt:
        config = _without_chunks(config, longest, longest)
    elif loader.dry_model.has_two_way_images:
        config = replace(config, disable_chunked_mm_input=True)
    return ResolvedModel(processor, loader, config, longest)


def open_model(
    checkpoint: Checkpoint, backend: Backend, config: EngineConfig, with_vision: bool = False
) -> Loader[Model]:
    whole = Settings(checkpoint.config)
    heads = _label_tokens(checkpoint), read_modules(checkpoint).dense
    assembly = Assembly(whole, find_family(whole), config, with_vision, *heads)
    return Loader(checkpoint, assembly, backend, config.quantization, config.dtype, not with_vision)


def _label_tokens(checkpoint: Checkpoint) -> list[int]:
    """The ids of `classifier_from_token`, whose rows of the language model's head classify."""
    if not checkpoint.config.get("classifier_from_token"):
        return []
    tokenizer, names = Tokenizer(checkpoint.files), label_names(Settings(checkpoint.config))
    if unknown := [name for name in names if not tokenizer.ids_of(name)]:
        checks.refuse("each of classifier_from_token", "a token of the vocabulary", unknown[0])
    return [tokenizer.ids_of(name).pop() for name in names]


def _longest_sequence(checkpoint: Checkpoint, model: Model, config: EngineConfig) -> int:
    if config.max_model_len and config.max_model_len > model.max_len:
        limit = f"at most {model.max_len}, the model's context length"
        checks.refuse("max_model_len", limit, config.max_model_len)
    trained = None if model.unembedding else read_modules(checkpoint).max_length
    return config.max_model_len or min(trained or model.max_len, model.max_len)


def _resolve_loops(model: Model, config: EngineConfig) -> EngineConfig:
    if not model.looped and (config.num_loops or 1) > 1:
        raise ValueError(f"num_loops is {config.num_loops}, but this model is not a looped one")
    if model.looped and config.kv_layout == "shared":
        log.warning('kv_layout="shared" is not how this model was trained; quality can collapse')
    elif config.kv_layout == "shared":
        log.warning('kv_layout="shared" has no effect, since this model is not a looped one')
        return replace(config, kv_layout="last_exited")
    return config


def _resolve_for_encoder(config: EngineConfig, longest: int) -> EngineConfig:
    """Turn off chunking and caching, since each of an encoder's rows attends to all the others."""
    return replace(
        _without_chunks(config, longest, ENCODER_BUDGET),
        enable_prefix_caching=False,
        kv_cache_dir=None,
        kv_cache_dtype="float32",  # the cache holds only the current layer, so it is small
    )


def _without_chunks(config: EngineConfig, longest: int, usual_budget: int) -> EngineConfig:
    """Turn off chunking, for a model whose prompt attends both ways."""
    budget = config.max_num_batched_tokens
    if config.long_prefill_token_threshold or (budget or longest) < longest:
        log.warning("This model's input runs whole, so a step may have %d tokens", longest)
    return replace(
        config,
        enable_chunked_prefill=False,
        long_prefill_token_threshold=0,
        target_step_ms=None,
        max_num_batched_tokens=max(budget or usual_budget, longest, config.max_num_seqs or 0),
    )


def end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer, model: Model) -> frozenset[int]:
    """Every end token that any file declares."""
    found = tokenizer.ids_of(tokenizer.named.get("eos_token", ""), *model.extra_eos)
    for config in (checkpoint.config, text_config(checkpoint.config), checkpoint.generation_config):
        if (declared := config.get("eos_token_id")) is not None:
            listed = declared if isinstance(declared, list) else [declared]
            found.update(checks.token_ids("eos_token_id", listed))
    return frozenset(found)


def pinned(
    model: str | os.PathLike[str], checkpoint: Checkpoint, config: EngineConfig
) -> tuple[str, EngineConfig]:
    """The model and its options for another process, which may start next week, in another folder.

    Paths become absolute, and a Hub model gets its commit.
    """
    config, files = _with_absolute_paths(config), checkpoint.adapter or checkpoint.origin
    if files.on_hub:
        return os.fspath(model), replace(config, revision=files.folder.name)
    return os.path.abspath(files.folder if checkpoint.adapter else checkpoint.path), config


def _with_absolute_paths(config: EngineConfig) -> EngineConfig:
    paths = {"tokenizer": config.tokenizer, "download_dir": config.download_dir}
    if config.generation_config not in ("auto", "vllm"):
        paths["generation_config"] = config.generation_config
    folders: dict[str, Any] = {
        name: os.path.abspath(path) for name, path in paths.items() if path and os.path.isdir(path)
    }
    if config.mmproj and os.path.isfile(config.mmproj):
        folders["mmproj"] = os.path.abspath(config.mmproj)
    for name in ("kv_cache_dir", "record", "prepared_dir"):
        if path := getattr(config, name):
            folders[name] = os.path.abspath(os.path.expanduser(path))
    if (given := config.speculative_config) and given.model and os.path.exists(given.model):
        folders["speculative_config"] = replace(given, model=os.path.abspath(given.model))
    adapters = [
        json.dumps({"name": name, "path": os.path.abspath(path) if os.path.isdir(path) else path})
        for name, path in config.named_adapters().items()
    ]
    return replace(
        config, lora_modules=adapters or None, chat_template=template_source(config), **folders
    )
