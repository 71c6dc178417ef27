"""Tensors from a checkpoint's weights files, whichever way those were saved."""

import math
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

import numpy as np

from ...backends.specs import BFLOAT16, Array
from ...util import checks
from ..config.dense_module import PREFIX, dense_folders
from ..files import Files
from . import pytorch, safetensors
from .base import Shape, TensorEntry
from .matrices import StoredMatrix, read_rows
from .names import COMPUTED, INTEGER_TABLES, usual_names

DTYPES: dict[str, Any] = {"BF16": BFLOAT16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
INTEGERS: dict[str, Any] = {"I32": np.int32, "I64": np.int64}
WHOLE = ("model.safetensors", "pytorch_model.bin")  # in order of preference
INDEX = ".index.json"


class PlainRows(StoredMatrix):
    """An unquantised tensor, as rows along its last axis."""

    def __init__(self, entry: TensorEntry) -> None:
        self._offset, self.files = entry.offset, (entry.path,)
        self.shape = math.prod(entry.shape[:-1]), entry.shape[-1]
        self.dtype = np.dtype((DTYPES | INTEGERS)[entry.dtype])
        self.row_bytes = self.shape[1] * self.dtype.itemsize

    def take(self, rows: Array) -> Array:
        return read_rows(self.files[0], self._offset, int(self.row_bytes), rows).view(self.dtype)


class StoredTensors:
    """The tensors in a checkpoint's weights files.

    A tensor that an index lists comes only from the file named there.
    """

    def __init__(self, checkpoint: Files, named: Any = None, modules: Files | None = None) -> None:
        """`named` is the file to read in place of the usual ones.

        `modules` has sentence-transformers' module folders, if the checkpoint itself does not.
        """
        files, index = _find_files(checkpoint, named)
        entries: dict[str, TensorEntry] = {}
        for file, path in zip(files, checkpoint.fetch(*files), strict=True):
            for name, entry in _read_entries(file, path).items():
                # Such as a step count.
                is_counter = entry.dtype == "I64" and math.prod(entry.shape) == 1
                if index.get(name, file) == file and not is_counter:
                    entries[name] = entry
        usual = usual_names(entries.keys() | index.keys())
        self.entries = {usual[name]: entry for name, entry in entries.items()}
        self.entries |= _dense_entries(modules or checkpoint)
        self._index = {usual[name]: file for name, file in index.items()}

    def names(self) -> Set[str]:
        return self.entries.keys()

    def items(self) -> Iterator[tuple[str, Array]]:
        """Every float tensor, whole, with its name."""
        for name, (_, _, dtype, shape) in self.entries.items():
            is_constant = name.endswith(INTEGER_TABLES) and dtype in INTEGERS
            if not (is_constant or name.endswith(COMPUTED)) and (shape or dtype in DTYPES):
                self.dtype(name, shape)
                yield name, self.read(name, shape, 0, 1, shape)[0]

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        if name in self._index and name not in self.entries:
            raise ValueError(f"the index puts {name} in {self._index[name]}, which lacks it")
        if name not in self.entries:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        _, _, dtype, stored = self.entries[name]
        if dtype not in DTYPES:
            raise ValueError(f"the tensor {name} is {dtype}; supported: {', '.join(DTYPES)}")
        if stored != shape:
            raise ValueError(f"the tensor {name} has shape {stored}; config.json implies {shape}")
        return np.dtype(np.float32 if dtype == "F64" else DTYPES[dtype])

    def rows(self, name: str, shape: Shape) -> StoredMatrix:
        entry = self.entries.get(name)
        if not (entry and entry.dtype in INTEGERS and entry.shape == shape):
            self.dtype(name, shape)
        return PlainRows(self.entries[name])

    def matrix(self, name: str) -> StoredMatrix | None:
        return None

    def read(self, name: str, shape: Shape, start: int, stop: int, row: Shape) -> Array:
        # Read, not mapped: mapped pages would double the peak memory.
        entry, size = self.entries[name], math.prod(row)
        dtype = np.dtype(DTYPES[entry.dtype])
        offset = entry.offset + start * size * dtype.itemsize
        values = np.fromfile(entry.path, dtype, (stop - start) * size, offset=offset)
        return values.reshape(stop - start, *row).astype(self.dtype(name, shape), copy=False)


def _read_entries(file: str, path: Path) -> dict[str, TensorEntry]:
    return (safetensors if file.endswith(".safetensors") else pytorch).read_entries(path)


def _dense_entries(files: Files) -> Iterator[tuple[str, TensorEntry]]:
    for folder in dense_folders(files):
        if file := next(filter(files.has, (_inside(f"{folder}/{x}") for x in WHOLE)), None):
            for name, entry in _read_entries(file, *files.fetch(file)).items():
                yield f"{PREFIX}{folder}.{name}", entry


def _find_files(checkpoint: Files, named: Any) -> tuple[list[str], dict[str, str]]:
    """The weights files, and the index's map from tensors to them."""
    choices = [checks.text("transformers_weights", named).removesuffix(INDEX)] if named else WHOLE
    present = (x for x in choices if checkpoint.has(x) or checkpoint.has(x + INDEX))
    whole = _inside(next(present, choices[0]))
    index = checkpoint.json(whole + INDEX).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(x, str) for x in index.values()):
        checks.refuse(f"weight_map in {whole}{INDEX}", "an object of file names", index)
    files = sorted(map(_inside, set(index.values())))
    if not files or (checkpoint.has(whole) and _prefers_whole(checkpoint, whole, files, named)):
        files, index = [whole], {}
    if missing := [file for file in files if not checkpoint.has(file)]:
        hint = ""
        if others := checkpoint.ending_in(".gguf"):
            hint = f"; for a GGUF file such as {others[0]}, name it as {checkpoint.name}:TYPE"
        raise ValueError(f"{checkpoint.name} lacks the weights file {missing[0]}{hint}")
    return files, index


def _prefers_whole(checkpoint: Files, whole: str, shards: list[str], named: Any) -> bool:
    """Whether to read the whole file, where there is an index too."""
    if whole in shards or named:
        is_stale = named and not any(map(checkpoint.has, shards))
        return whole not in shards and bool(named == whole or is_stale)
    # Saving whole over shards deletes them, and leaves their index. A publisher has tried its
    # files with transformers, which takes the whole one.
    if checkpoint.on_hub or not any(map(checkpoint.has, shards)):
        return True
    raise ValueError(
        f"{checkpoint.name} has both {whole} and shards, which may be of different saves; delete "
        f"the older, or set transformers_weights in hf_overrides to {whole} or {whole}{INDEX}"
    )


def _inside(file: str) -> str:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise ValueError(f"the weights file {file} is outside the checkpoint")
    return file
