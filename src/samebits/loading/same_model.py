"""Checks that an update's folder differs from the loaded model in its tensors alone.

Configs are compared by the models that they build, since each save rewrites keys and adds defaults.
"""

import types
from typing import Any

import numpy as np

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.config.generation import FILE as GENERATION_FILE
from ..checkpoints.config.generation import banned_tokens, sampling_defaults
from ..checkpoints.files import Files
from ..checkpoints.folder import FolderCheckpoint
from ..config import EngineConfig
from ..intake.intake import Intake
from ..intake.processor import Processor
from ..layers.model import Model
from ..weights.loader import Loader
from .model import config_options, end_tokens, open_model

# Keys of config.json that differ between saves of one model.
INCIDENTAL = {"transformers_version", "dtype", "torch_dtype", "use_cache", "_name_or_path"}
# Attributes that follow the stored type, which an update rounds away, that are a RoPE's cache, or
# that are the raw config, whose meaning the other attributes hold.
UNCOMPARED_ATTRIBUTES = {"dtype", "_table", "config"}


def require_same_model(
    folder: str, loaded: Loader[Model], intake: Intake, config: EngineConfig
) -> None:
    """Refuse a folder from which a fresh load would answer otherwise. Absent files are no fault."""
    if not (files := Files(folder)).has("config.json"):
        return
    new = FolderCheckpoint(files, config_options(config))
    if difference := _difference(new, loaded, intake, config):
        raise ValueError(
            f"an update takes only tensors, but {folder} also has {difference}; load it as a new "
            "model"
        )


def _difference(
    new: Checkpoint, loaded: Loader[Model], intake: Intake, config: EngineConfig
) -> str | None:
    old, info, old_model = loaded.checkpoint, intake.info, loaded.dry_model
    with_vision = old_model.tower is not None and bool(new.config.get("vision_config"))
    if new.config != old.config:
        before, after = (
            open_model(x, loaded.backend, config, with_vision).dry_model for x in (old, new)
        )
        if not _same(before, after, set()):
            keys = sorted((new.config.keys() | old.config.keys()) - INCIDENTAL)
            changed = (key for key in keys if new.config.get(key) != old.config.get(key))
            return f"another config.json (it differs in {', '.join(changed)})"
    if new.files.has("tokenizer.json") and intake.tokenizer.present:
        processor = Processor(new, config)
        if processor.tokenizer.vocabulary() != intake.tokenizer.vocabulary():
            return "another tokenizer"
        if processor.template.sources not in ({}, intake.template.sources):
            return "another chat template"
    if not info.generates:
        return None
    if not end_tokens(new, intake.tokenizer, old_model) <= info.eos_ids:
        return "other end tokens"
    settings = new.generation_config
    sampling = sampling_defaults(settings), banned_tokens(settings, info.vocab)
    if new.files.has(GENERATION_FILE) and sampling != (info.defaults, info.banned):
        return f"other sampling settings in {GENERATION_FILE}"
    return None


def _same(a: Any, b: Any, seen: set[tuple[int, int]]) -> bool:
    """Whether two parts of dry models have the same structure and constants."""
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, int | float | str | None):
        return bool(a == b)
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(_same(x, y, seen) for x, y in zip(a, b, strict=True))
    if isinstance(a, dict):
        keys = a.keys() - UNCOMPARED_ATTRIBUTES
        return a.keys() == b.keys() and all(_same(a[key], b[key], seen) for key in keys)
    if isinstance(a, types.FunctionType):
        cells = ([cell.cell_contents for cell in x.__closure__ or ()] for x in (a, b))
        return a.__code__ is b.__code__ and _same(next(cells), next(cells), seen)
    is_ours = type(a).__module__.startswith("samebits.")  # anything else is a device's blank tensor
    if not is_ours or (id(a), id(b)) in seen:
        return True
    seen.add((id(a), id(b)))
    return _same(vars(a), vars(b), seen)
