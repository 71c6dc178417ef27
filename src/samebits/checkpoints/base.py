"""A checkpoint: its files, its settings, and where its tensors come from."""

import os
from collections.abc import Set
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..backends.ops import Array
from .files import Files
from .generation import read_generation_config
from .matrices import StoredMatrix
from .multimodal import text_config
from .settings import override

Shape = tuple[int, ...]


class Entry(NamedTuple):
    """Where a tensor lies in a weights file."""

    path: Path
    offset: int
    dtype: str  # as safetensors names it
    shape: Shape


class Tensors(Protocol):
    """Where tensors come from."""

    def names(self) -> Set[str]:
        """The tensors that are stored."""

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        """The tensor's type, after checking that it exists and has that shape."""

    def read(self, name: str, shape: Shape, start: int, stop: int, row: Shape) -> Array:
        """A run of its rows. `row` is their shape, which is some of the last of its axes."""

    def matrix(self, name: str) -> StoredMatrix | None:
        """The tensor, if it is stored as a matrix's rows and not as transformers has it."""


class NoConfig(ValueError):
    pass


class Checkpoint(Files):
    """`config` and `generation_config` are the ones in force, with the options applied."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        download_dir: str | None = None,
        overrides: dict[str, Any] | None = None,
        generation_config: str = "auto",
    ) -> None:
        super().__init__(model, revision, download_dir)
        self._settle(overrides, generation_config)

    @property
    def is_quantized(self) -> bool:
        return bool(text_config(self.config).get("quantization_config"))

    def _settle(self, overrides: dict[str, Any] | None, generation_config: str) -> None:
        if not self.has("config.json"):
            raise NoConfig(f"{self.name} has no config.json")
        self.adapter: Files | None = None  # if the model was named by an adapter of it
        self.overrides = overrides or {}
        self.config = override(self.json("config.json"), self.overrides)
        self.generation_config = read_generation_config(self, self.config, generation_config)
