"""Model families, and loading one from a checkpoint."""

import logging
from collections.abc import Callable

from tqdm import tqdm

from ..backends.base import Backend
from ..checkpoints.base import Checkpoint
from ..checkpoints.safetensors import DummyTensors, StoredTensors
from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.model import Model
from .huginn import Huginn
from .llama import Llama, Mistral, Qwen2, Qwen3
from .nanbeige import Nanbeige
from .ouro import Ouro

log = logging.getLogger(__name__)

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


class Loader:
    """Knows a model's shape from config.json alone, so options are checked before any download."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, quantization: str | None) -> None:
        self._checkpoint, self._backend = checkpoint, backend
        self._bits = {None: None, "int8": 8, "int4": 4}[quantization]
        self._config = Settings(checkpoint.config)
        self._family = _find_family(self._config)
        self._config.forbid("quantization_config")
        census = Weights(DummyTensors(checkpoint.config), backend, self._bits)
        self.outline = self._family(self._config, census)  # has no weights
        self.bytes = census.bytes

    def load(self, dummy: bool) -> tuple[Model, str]:
        """The model, and a hash of its weights."""
        checkpoint = self._checkpoint
        tensors = DummyTensors(checkpoint.config) if dummy else StoredTensors(checkpoint)
        census = Weights(tensors, self._backend, self._bits)
        self._family(self._config, census)
        if census.bytes > (free := self._backend.free_memory()):
            raise ValueError(
                f"the weights of {checkpoint.name} need {census.bytes / 2**30:.2f} GiB, but only "
                f"{free / 2**30:.2f} GiB of memory is free"
            )
        if unused := census.unused():
            shown = ", ".join(unused[:4])
            log.warning("config.json has no place for %d stored tensors: %s", len(unused), shown)
        with tqdm(
            desc="Loading", total=census.bytes, unit="B", unit_scale=True, leave=False, disable=None
        ) as bar:
            weights = Weights(tensors, self._backend, self._bits, bar.update)
            return self._family(self._config, weights), weights.hash.hexdigest()


def _find_family(config: Settings) -> Family:
    named = config.get("architectures")
    for (architecture, model_type), family in FAMILIES.items():
        if named == [architecture] or (not named and config.get("model_type") == model_type):
            return family
    supported = ", ".join(architecture for architecture, _ in FAMILIES)
    raise ValueError(
        f"unknown architecture {named or config.get('model_type')} in config.json; "
        f"supported: {supported}"
    )
