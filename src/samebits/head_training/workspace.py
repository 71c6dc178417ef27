"""The folder in which an unfinished training keeps its work, so that the same command resumes."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..util.files import open_exclusively

FORMAT = "samebits-head-training-1"


class Workspace:
    def __init__(self, head: Path) -> None:
        self.folder = head / "training"
        self.checkpoint = self.folder / "checkpoint.pt"
        self._settings = self.folder / "settings.json"
        if not self._settings.exists() and head.is_dir() and any(head.iterdir()):
            raise ValueError(f"{head} is not empty; name a new folder for the head")
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # it holds prompts
        self._file = open_exclusively(self._settings)

    def claim(self, settings: dict[str, Any]) -> None:
        """Note what decides the answers, and refuse answers that were made otherwise."""
        settings = {"format": FORMAT} | settings
        if not any(self.folder.glob("*.safetensors")):
            self._file.truncate(0)
            self._file.write(json.dumps(settings).encode())
            return self._file.flush()
        stored = json.loads(self._file.read() or "{}")
        if other := next((name for name in settings if stored.get(name) != settings[name]), None):
            raise ValueError(
                f"{self.folder} holds answers from a run with another {other}; delete that "
                "folder, or name another for the head"
            )

    def answer(self, index: int) -> Path:
        return self.folder / f"{index}.safetensors"

    def close(self) -> None:
        self._file.close()

    def delete(self) -> None:
        shutil.rmtree(self.folder)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `path` once it is whole."""
    yield (partial := path.with_name(f"{path.name}.partial"))
    partial.replace(path)
