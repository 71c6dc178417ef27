"""A checkpoint: its small files, the settings in force, and its tensors."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from .config.generation import override_generation, read_generation_config
from .config.settings import override
from .files import Files, SmallFiles
from .tensors.base import Tensors


class ConfigOptions(NamedTuple):
    """The engine options that change a checkpoint's settings."""

    overrides: dict[str, Any] | None = None
    generation_config: str = "auto"
    generation_overrides: dict[str, Any] | None = None
    mmproj: str | bool = False  # a GGUF model's image encoder, or whether to look for one


class Checkpoint(ABC):
    """A model in any format. `config` and `generation_config` have the options applied."""

    path: Path  # the local folder or file that holds the model
    is_quantized: bool
    is_trainable: bool  # whether it stores the tensors that a trainer has

    def __init__(self, origin: Files, files: SmallFiles, options: ConfigOptions) -> None:
        """`origin` is the folder or repository that holds the checkpoint."""
        self.name, self.origin, self.files = files.name, origin, files
        self.adapter: Files | None = None  # set if the user named an adapter of this model
        self.overrides = options.overrides or {}
        self.config = override(files.json("config.json"), self.overrides)
        stored = read_generation_config(files, self.config, options.generation_config)
        self.generation_config = override_generation(stored, options.generation_overrides or {})

    @abstractmethod
    def tensors(self) -> Tensors:
        """The stored tensors. This call downloads the weights files."""

    @abstractmethod
    def weight_files(self) -> list[Path]:
        """The files that `tensors` reads."""

    @abstractmethod
    def dry_tensors(self) -> Tensors:
        """Tensors for a dry run, which need no download."""
