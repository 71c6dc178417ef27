"""Writes a model's small files as a checkpoint of it will have them.

They are in the fingerprint, so a logged rollout can then be tied to a checkpoint.
"""

import contextlib
import copy
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.trainer_utils import align_special_tokens

from ..checkpoints.files import Files

CONFIGS = ("config.json", "generation_config.json")
# What loading and training set in a config, with no effect on the model's equations.
BOOKKEEPING = {
    "dtype",
    "use_cache",
    "_name_or_path",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
}


def save_model_files(model: Any, tokenizer: Any, folder: str) -> None:
    align_special_tokens(model, tokenizer)  # as training does when it begins
    tokenizer.save_pretrained(folder)
    if hasattr(model, "peft_config") and _copy_from_base(model.config, folder):
        return
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(_unwrapped(model)).__name__]
    config.save_pretrained(folder)
    with contextlib.suppress(ValueError):  # transformers saves no settings that it finds unsound
        model.generation_config.save_pretrained(folder)


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _copy_from_base(config: Any, folder: str) -> bool:
    """Copy the base model's files, as an adapter's checkpoint will load them.

    Returns False if the model has changed since.
    """
    try:
        files = Files(config.name_or_path)
        stored, current = AutoConfig.from_pretrained(files.folder).to_dict(), config.to_dict()
    except (OSError, ValueError):
        return False
    if _equations(stored) != _equations(current):
        return False
    for name in filter(files.has, CONFIGS):
        shutil.copyfile(files.fetch(name)[0], Path(folder, name))
    return True


def _equations(config: dict[str, Any]) -> dict[str, Any]:
    kept = ((key, x) for key, x in config.items() if key not in BOOKKEEPING)
    return {key: _equations(x) if isinstance(x, dict) else x for key, x in kept}
