"""The model families, a file for each."""

import logging
from collections.abc import Callable

from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.model import Model
from .huginn import Huginn
from .llama import Llama
from .mistral import Mistral
from .nanbeige import Nanbeige
from .ouro import Ouro
from .qwen2 import Qwen2
from .qwen3 import Qwen3

log = logging.getLogger(__name__)

Family = Callable[[Settings, Weights], Model]
# By architecture and model_type.
FAMILIES: dict[tuple[str, str], Family] = {
    ("LlamaForCausalLM", "llama"): Llama,
    ("MistralForCausalLM", "mistral"): Mistral,
    ("MinistralForCausalLM", "ministral"): Mistral,
    ("Qwen2ForCausalLM", "qwen2"): Qwen2,
    ("Qwen3ForCausalLM", "qwen3"): Qwen3,
    ("NanbeigeForCausalLM", "nanbeige"): Nanbeige,
    ("OuroForCausalLM", "ouro"): Ouro,
    ("RavenForCausalLM", "huginn_raven"): Huginn,
}


def find_family(config: Settings) -> Family:
    """By architecture, or else by model_type, which is all that transformers goes by."""
    named, kind = config.get("architectures"), config.get("model_type")
    for (architecture, _), family in FAMILIES.items():
        if named == [architecture]:
            return family
    # Trainers' wrappers rename the class, but a class with another head is no language model.
    is_causal = "ForCausalLM" in str(named) or named == [f"{str(kind).title()}Model"]
    for (architecture, model_type), family in FAMILIES.items():
        if kind == model_type and (is_causal or not named):
            if named:
                log.warning("%s is run as %s, by its model_type", named, architecture)
            return family
    supported = ", ".join(architecture for architecture, _ in FAMILIES)
    raise ValueError(f"unknown architecture {named or kind} in config.json; supported: {supported}")
