"""The model families, a file for each."""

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

Family = Callable[[Settings, Weights], Model]
# By architecture and model_type.
FAMILIES: dict[tuple[str, str], Family] = {
    ("LlamaForCausalLM", "llama"): Llama,
    ("MistralForCausalLM", "mistral"): Mistral,
    ("Qwen2ForCausalLM", "qwen2"): Qwen2,
    ("Qwen3ForCausalLM", "qwen3"): Qwen3,
    ("NanbeigeForCausalLM", "nanbeige"): Nanbeige,
    ("OuroForCausalLM", "ouro"): Ouro,
    ("RavenForCausalLM", "huginn_raven"): Huginn,
}


def find_family(config: Settings) -> Family:
    named = config.get("architectures")
    for (architecture, model_type), family in FAMILIES.items():
        if named == [architecture] or (not named and config.get("model_type") == model_type):
            return family
    supported = ", ".join(architecture for architecture, _ in FAMILIES)
    raise ValueError(
        f"unknown architecture {named or config.get('model_type')} in config.json; "
        f"supported: {supported}"
    )
