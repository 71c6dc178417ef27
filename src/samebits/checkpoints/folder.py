"""A checkpoint as transformers saves it."""

from pathlib import Path

from .checkpoint import Checkpoint, ConfigOptions
from .config.multimodal import text_config
from .config.pooling import adapter_with_modules
from .config.settings import Settings
from .files import Files
from .quantized.tensors import QuantizedTensors, quantization_of
from .tensors.base import Tensors
from .tensors.dummy import DummyTensors
from .tensors.stored import StoredTensors


class FolderCheckpoint(Checkpoint):
    def __init__(self, files: Files, options: ConfigOptions) -> None:
        if isinstance(options.mmproj, str):
            raise ValueError(f"mmproj is for a GGUF model, and {files.name} is none")
        super().__init__(files, files, options)
        self._quantization = quantization_of(Settings(text_config(self.config)), files)
        self.path, self.is_quantized = files.folder, self._quantization is not None
        self.is_trainable = not self.is_quantized

    def tensors(self) -> Tensors:
        if self._quantization:
            return QuantizedTensors(self._stored(), self._quantization)
        return self._stored()

    def weight_files(self) -> list[Path]:
        return list({entry.path for entry in self._stored().entries.values()})

    def dry_tensors(self) -> Tensors:
        return DummyTensors(self.config)

    def _stored(self) -> StoredTensors:
        named = self.config.get("transformers_weights")
        return StoredTensors(self.origin, named, adapter_with_modules(self))
