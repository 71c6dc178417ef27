"""Finds a checkpoint's files, in a folder or on the Hub. Code in a checkpoint is never fetched."""

import os
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..backends.ops import Array
from ..util import checks
from ..util.files import read_json

INDEX = "model.safetensors.index.json"
SMALL_FILES = [
    INDEX,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]


Shape = tuple[int, ...]


class Tensors(Protocol):
    """Where tensors come from."""

    def names(self) -> set[str]:
        """The tensors that are stored."""

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        """The tensor's type, after checking that it exists and has that shape."""

    def read(self, name: str, shape: Shape, start: int, stop: int) -> Array:
        """A run along the first axis."""


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            checks.refuse("model", "a Hub id or a folder", model)
        self.name, self.folder = os.fspath(model), Path(model).expanduser()
        self.on_hub = not self.folder.is_dir()
        if self.folder.is_file():
            raise ValueError(f"{self.name} is a file; give the folder that holds config.json")
        if self.on_hub:
            self.folder = self._download(SMALL_FILES, revision, progress=False)
        elif revision is not None:
            raise ValueError(f"revision applies to Hub models, but {self.name} is a folder")
        if not (self.folder / "config.json").exists():
            raise ValueError(f"{self.name} has no config.json")
        self.config = self.json("config.json")
        self.generation_config = self.json("generation_config.json")

    def json(self, name: str) -> dict[str, Any]:
        """An optional file's contents."""
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def fetch(self, names: list[str]) -> None:
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and self.on_hub:
            # A snapshot's folder is named for its commit, which keeps all files to one revision.
            self._download(missing, self.folder.name, progress=True)
        for name in missing:
            if not (self.folder / name).exists():
                raise ValueError(f"{self.name} lacks the weights file {name}")

    def _download(self, names: list[str], revision: str | None, *, progress: bool) -> Path:
        from .hub import download  # slow to import, and folders do not need it

        return download(self.name, names, revision, progress=progress)
