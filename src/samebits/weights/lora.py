"""LoRA adapters, as PEFT saves them."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..backends.specs import Array, LowRank, Matrix
from ..checkpoints.config.settings import Settings
from ..checkpoints.files import Files
from ..checkpoints.tensors.stored import StoredTensors
from .ledger import Ledger, Source, hash_of
from .pieces import read
from .updates import to_array

CONFIG = "adapter_config.json"
FILES = ("adapter_model.safetensors", "adapter_model.bin")
FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.[^.]+)?\.weight")
# Keys that are read, or that only describe the training or the tensors. Any other key must be off.
KNOWN = """
    auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha
    lora_dropout megatron_core peft_type peft_version qalora_group_size r rank_pattern alpha_pattern
    revision runtime_config target_modules task_type use_rslora
"""
# Other initialisations also change the base model, and the adapter does not hold that change.
INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


class Factors(NamedTuple):
    """One module's LoRA factors, from NumPy or PyTorch. They add `scale * (x @ down.T) @ up.T`."""

    down: Any
    up: Any
    scale: float


PARTS = ("lora_A.weight", "lora_B.weight", "lora_scale")  # a module's `Factors`, when they are sent


def tensors_from(factors: Mapping[str, Factors]) -> dict[str, Any]:
    """An adapter as tensors to send."""
    return {
        f"{module}.{part}": tensor
        for module, (down, up, scale) in factors.items()
        for part, tensor in zip(PARTS, (down, up, np.array(float(scale))), strict=True)
    }


def factors_from(tensors: Mapping[str, Array]) -> dict[str, Factors]:
    modules = {name.rpartition(".lora_")[0] for name in tensors}
    if not modules or tensors.keys() != {f"{module}.{x}" for module in modules for x in PARTS}:
        raise ValueError(f"an adapter needs exactly {', '.join(PARTS)} for each of its modules")
    each = {module: [tensors[f"{module}.{part}"] for part in PARTS] for module in sorted(modules)}
    if any((x.ndim, y.ndim, scale.size) != (2, 2, 1) for x, y, scale in each.values()):
        raise ValueError("an adapter's factors must be matrices, and each scale one number")
    return {module: Factors(down, up, scale.item()) for module, (down, up, scale) in each.items()}


def check_settings(config: Settings) -> None:
    config.require(peft_type="LORA", bias="none")
    config.forbid(*sorted(config.values.keys() - KNOWN.split()))
    if config.get("init_lora_weights", True) not in INITIALISATIONS:
        config.refuse("init_lora_weights", "; convert it to a plain adapter as PEFT saves it")


def weights_file(adapter: Files) -> str:
    return next(filter(adapter.has, FILES), FILES[0])


def read_adapter(files: Files, ledger: Ledger) -> dict[str, Factors]:
    """The factors, by module. PEFT may save whole tensors too, which must be the base model's."""
    config = Settings(files.json(CONFIG, required=True), file=CONFIG)
    check_settings(config)
    halves: dict[str, dict[str, Array]] = {}
    for name, values in StoredTensors(files, weights_file(files)).items():
        if match := FACTOR.fullmatch(name):
            halves.setdefault(match[1].removeprefix("base_model.model."), {})[match[2]] = values
        elif ".lora_" in name or ".modules_to_save." in name:
            raise ValueError(
                f"the adapter has the tensor {name}; only linear modules can be adapted"
            )
        elif not _is_unchanged(ledger, name, values):
            raise ValueError(
                f"the adapter replaces the tensor {name} with other values, which is not "
                "implemented; merge the adapter into its base model"
            )
    if lone := [module for module, found in halves.items() if len(found) < 2]:
        raise ValueError(f"the adapter has only one of lora_A and lora_B for {lone[0]}")
    return {
        module: Factors(found["A"], found["B"], _scale(config, module, len(found["A"])))
        for module, found in halves.items()
    }


def bind_adapter(ledger: Ledger, adapter: Mapping[str, Factors]) -> tuple[list[LowRank], bytes]:
    """An adapter's low-rank terms, and a digest of their numbers and places.

    No name or path enters the digest.
    """
    places, terms = linear_modules(ledger), {}
    for module, (down, up, scale) in adapter.items():
        if (name := ledger.find(f"{module}.weight")) is None:
            continue
        if len(places.get(name, ())) != 1:
            raise ValueError(f"the adapter has {module}, which is not a linear module here")
        [(matrix, rows)] = places[name]
        down, up = (to_array(module, x, np.dtype(np.float32)) for x in (down, up))
        expected = (len(down), matrix.spec.inputs), (len(rows), len(down))
        if (down.shape, up.shape) != expected:
            raise ValueError(
                f"the adapter's factors for {module} have the shapes {down.shape} and {up.shape}; "
                f"this model needs {expected[0]} and {expected[1]}"
            )
        terms[name] = LowRank(matrix, rows, down, up * np.float32(scale))
    if not terms:
        raise ValueError("the adapter has none of this model's modules")
    digest = xxhash.xxh3_128()
    for name, term in sorted(terms.items()):
        for part in (f"{name} {len(term.down)}".encode(), term.down.data, term.up.data):
            digest.update(part)
    return [terms[name] for name in sorted(terms)], digest.digest()


def linear_modules(ledger: Ledger) -> dict[str, list[tuple[Matrix, Array]]]:
    """The matrices and rows that each linear module's weight became. Experts are left out."""
    places: dict[str, list[tuple[Matrix, Array]]] = {}
    for binding, matrix in ledger.matrices:
        if binding.spec.experts == 1:
            for source, rows in binding.places():
                places.setdefault(source.name, []).append((matrix, rows))
    return places | {other: places[name] for other, name in ledger.tied.items()}


def _is_unchanged(ledger: Ledger, given_name: str, values: Array) -> bool:
    """Whether these are the loaded model's values, in its own type or in the trainer's."""
    if (name := ledger.find(given_name)) is None:
        return True
    kind = ledger.kinds.get(name := ledger.tied.get(name, name))
    if not kind or kind.shape != values.shape:
        return False
    if hash_of(to_array(given_name, values, kind.dtype)) == ledger.hashes[name]:
        return True
    base = np.concatenate(list(read(ledger.tensors, Source(name=name, shape=kind.shape))))
    is_current = ledger.tensors.matrix(name) is not None or hash_of(base) == ledger.hashes[name]
    return is_current and np.array_equal(to_array(name, base, values.dtype), values)


def _scale(config: Settings, module: str, rank: int) -> float:
    patterns = config.section("alpha_pattern")
    matched = next(_matching(patterns, module), None)
    alpha = patterns.number(matched) if matched else config.number("lora_alpha", 8)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)


def _matching(patterns: Settings, module: str) -> Iterator[str]:
    for pattern in patterns.values:
        try:
            if re.match(rf"(.*\.)?({pattern})$", module):
                yield pattern
        except re.error:
            patterns.refuse(pattern, "; its key is not a regular expression")
