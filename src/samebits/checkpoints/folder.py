"""A checkpoint as transformers saves it."""

from .checkpoint import Checkpoint, ConfigOptions
from .config.multimodal import text_config
from .config.pooling import adapter_with_modules
from .config.settings import Settings
from .files import Files
from .quantized.tensors import QuantizedTensors
from .tensors.base import Tensors
from .tensors.dummy import DummyTensors
from .tensors.stored import StoredTensors


class FolderCheckpoint(Checkpoint):
    def __init__(self, files: Files, options: ConfigOptions) -> None:
        super().__init__(files, files, options)
        self._text_config = Settings(text_config(self.config))
        self.path = files.folder
        self.is_quantized = bool(self._text_config.get("quantization_config"))
        self.is_trainable = not self.is_quantized

    def tensors(self) -> Tensors:
        named = self.config.get("transformers_weights")
        stored = StoredTensors(self.origin, named, adapter_with_modules(self))
        if self.is_quantized:
            return QuantizedTensors(stored, self._text_config.section("quantization_config"))
        return stored

    def dry_tensors(self) -> Tensors:
        return DummyTensors(self.config)
