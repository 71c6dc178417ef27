"""Finds a checkpoint's files, in a folder or on the Hub. Code in a checkpoint is never fetched."""

import os
from pathlib import Path
from typing import Any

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


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            checks.refuse("model", "a Hub id or a folder", model)
        self.name, self.folder = os.fspath(model), Path(model).expanduser()
        self.on_hub = not self.folder.is_dir()
        if self.folder.is_file():
            raise ValueError(f"{self.name} is a file; give the folder that holds config.json")
        if self.on_hub:
            self.folder = self._download(SMALL_FILES, revision, quiet=True)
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
            self._download(missing, self.folder.name, quiet=False)
        for name in missing:
            if not (self.folder / name).exists():
                raise ValueError(f"{self.name} lacks the weights file {name}")

    def _download(self, names: list[str], revision: str | None, quiet: bool) -> Path:
        import huggingface_hub as hub  # slow to import, and folders do not need it
        from huggingface_hub.errors import HFValidationError
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[misc]
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | ({"disable": True} if quiet else {}))

        try:
            return Path(
                hub.snapshot_download(
                    self.name, revision=revision, allow_patterns=names, tqdm_class=Bar
                )
            )
        except HFValidationError:
            raise ValueError(f"{self.name} is neither a folder nor a Hub id") from None
        except Exception as error:  # the client's errors share no base class with its transport's
            reason = " ".join(str(error).split("\n\n")[0].split())
            raise ValueError(
                f"{self.name} is not a folder, and the Hub did not give it: {reason}"
            ) from None
