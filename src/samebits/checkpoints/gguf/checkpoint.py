"""A GGUF file as a checkpoint."""

import json
import logging
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint, ConfigOptions
from ..config.multimodal import text_config
from ..config.settings import Settings
from ..files import Files
from .config import config_of
from .described import Described
from .header import Header, read_header
from .parts import parts_of, projector_among
from .projector import SEEING_ARCHITECTURES, Projector
from .tensors import GgufTensors
from .tokenizer import GgufVocabulary
from .types import FLOATS

log = logging.getLogger(__name__)

SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, origin: Files, file: str, options: ConfigOptions) -> None:
        paths = origin.fetch(*parts_of(file))
        header = _read_parts(paths)
        self._file = Described(name, header)
        self._projector = projector = _open_projector(origin, self._file, options.mmproj)
        files = MetadataFiles(name, self._file, header.metadata, projector)
        super().__init__(origin, files, options)
        self.path, self._paths, self.is_trainable = paths[0], paths, False
        self.is_quantized = any(info.type not in FLOATS for info in header.tensors.values())

    def tensors(self) -> GgufTensors:
        config = Settings(text_config(self.files.json("config.json")), file=self.name)
        return GgufTensors(self._file, config, self._projector.tensors() if self._projector else ())

    def weight_files(self) -> list[Path]:
        return self._paths + ([self._projector.path] if self._projector else [])

    def dry_tensors(self) -> GgufTensors:
        return self.tensors()


class MetadataFiles:
    """A GGUF file's metadata, presented as the JSON files of transformers."""

    def __init__(
        self, name: str, file: Described, metadata: dict[str, Any], projector: Projector | None
    ) -> None:
        self.name, vocabulary = name, GgufVocabulary(name, metadata)
        self._shown = _small_files(file, vocabulary, metadata)
        if projector:
            self._shown |= projector.small_files(file, self._shown["config.json"])
        self._tokenizer: str | ValueError | None = None
        try:
            self._tokenizer = json.dumps(vocabulary.tokenizer()) if vocabulary.present else None
        except ValueError as error:  # it matters only if no other tokenizer is named
            self._tokenizer = error

    def has(self, name: str) -> bool:
        return name in self._shown or (name == "tokenizer.json" and self._tokenizer is not None)

    def ending_in(self, suffix: str) -> list[str]:
        return []

    def text(self, name: str) -> str:
        if isinstance(self._tokenizer, ValueError):
            raise self._tokenizer
        assert name == "tokenizer.json" and self._tokenizer
        return self._tokenizer

    def json(self, name: str, required: bool = False) -> dict[str, Any]:
        return self._shown.get(name, {})

    def json_list(self, name: str) -> list[Any]:
        return self._shown[name]

    def fetch(self, *names: str) -> list[Path]:
        raise ValueError(f"{self.name} lacks the file {names[0]}")


def _open_projector(origin: Files, text: Described, given: str | bool) -> Projector | None:
    """The named image encoder; or with True, the one that plainly belongs to the model."""
    if isinstance(given, str):
        path = Path(given).expanduser()
        projector = Projector(path if path.is_file() else origin.fetch(given)[0])
        if misfit := projector.misfit(text):
            raise ValueError(misfit)
        return projector
    if not given or text.architecture not in SEEING_ARCHITECTURES:
        return None
    names = origin.ending_in(".gguf")
    if not (found := projector_among(names, is_one_model=origin.on_hub)):
        if any("mmproj" in name.lower() for name in names):
            log.info("For images, name the encoder of %s in the option mmproj", text.name)
        return None
    try:
        return _open_projector(origin, text, str(*origin.fetch(found)))
    except ValueError as error:
        log.warning("%s, so the model is loaded for text only", error)
        return None


def _read_parts(paths: list[Path]) -> Header:
    headers = list(map(read_header, paths))
    metadata, tensors = headers[0].metadata, {k: x for h in headers for k, x in h.tensors.items()}
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise ValueError(
            f"{paths[0]} is one of {count} parts, whose names must end as -00001-of-{count:05}.gguf"
        )
    if (listed := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ValueError(f"the parts of {paths[0]} hold {len(tensors)} tensors, and not {listed}")
    return Header(metadata, tensors)


def _small_files(
    file: Described, vocabulary: GgufVocabulary, metadata: dict[str, Any]
) -> dict[str, Any]:
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in SAMPLING.items()}
    sampling["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens") or None
    files: dict[str, Any] = {
        "config.json": config_of(file) | {"eos_token_id": vocabulary.end_ids()},
        "generation_config.json": {name: x for name, x in sampling.items() if x is not None},
        "tokenizer_config.json": vocabulary.config(),
    }
    if mode := POOLING_MODES.get(file.own.size("pooling_type", 0, least=0)):
        files["modules.json"] = [{"type": "Pooling", "path": "pooling"}, {"type": "Normalize"}]
        files["pooling/config.json"] = {"pooling_mode": mode}
    return files
