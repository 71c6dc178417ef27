"""A model's files, in a folder or on the Hub. Code among them is never fetched."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ..util import checks
from ..util.files import read_json, read_text

if TYPE_CHECKING:
    from .hub import Repository

SMALL_FILES = [
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "adapter_config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
]


class SmallFiles(Protocol):
    """A model's configs, tokenizer and templates, under transformers' file names."""

    name: str

    def has(self, name: str) -> bool: ...

    def ending_in(self, suffix: str) -> list[str]: ...

    def text(self, name: str) -> str: ...

    def json(self, name: str, required: bool = False) -> dict[str, Any]: ...

    def json_list(self, name: str) -> list[Any]: ...

    def fetch(self, *names: str) -> list[Path]: ...


class Files:
    """A folder or a Hub repository. The usual small files download at once, and others on use."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        download_dir: str | None = None,
        at_once: list[str] = SMALL_FILES,
        probe: str = "config.json",
    ) -> None:
        """`probe` is a file that probably exists.

        It is used to find the commit on a Hub that lists no files.
        """
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            checks.refuse("model", "a Hub id or a folder", model)
        self.name, self.folder = os.fspath(model), Path(model).expanduser()
        self.on_hub = not self.folder.is_dir()
        self._repository: Repository | None = None
        if self.folder.is_file():
            raise ValueError(f"{self.name} is a file; give the folder that holds it")
        if self.on_hub:
            from . import hub  # slow to import, and folders do not need it

            self._repository = hub.Repository(self.name, revision, download_dir, at_once, probe)
            self.folder = self._repository.folder
        elif revision is not None:
            raise ValueError(f"revision applies to Hub models, but {self.name} is a folder")

    def ending_in(self, suffix: str) -> list[str]:
        local = (
            str(path.relative_to(self.folder))
            for x in ("*", "*/*")
            for path in self.folder.glob(x + suffix)
        )
        listed = (self._repository and self._repository.listing) or ()
        return sorted({*local, *(name for name in listed if name.endswith(suffix))})

    @property
    def is_listed(self) -> bool:
        """Whether `ending_in` knows every file."""
        return not self._repository or self._repository.listing is not None

    def has(self, name: str) -> bool:
        return self._repository.has(name) if self._repository else (self.folder / name).exists()

    def fetch(self, *names: str) -> list[Path]:
        if absent := [name for name in names if not self.has(name)]:
            raise ValueError(f"{self.name} lacks the file {min(absent)}")
        for name in names:
            if self._repository and not (self.folder / name).exists():
                self._repository.download(name)
        return [self.folder / name for name in names]

    def downloaded_bytes(self) -> int:
        """The size of the repository in the Hub client's cache, partial files included."""
        return self._repository.downloaded_bytes() if self._repository else 0

    def text(self, name: str) -> str:
        return read_text(*self.fetch(name))

    def json(self, name: str, required: bool = False) -> dict[str, Any]:
        return read_json(self.fetch(name)[0]) if required or self.has(name) else {}

    def json_list(self, name: str) -> list[Any]:
        return read_json(self.fetch(name)[0], kind=list)
