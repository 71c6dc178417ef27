"""Tensors from safetensors files."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ..backends.ops import BFLOAT16, Array
from ..util import checks
from .base import INDEX, Checkpoint, Shape

DTYPES: dict[str, Any] = {"BF16": BFLOAT16, "F16": np.float16, "F32": np.float32}


class _Entry(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: Shape


class StoredTensors:
    """With an index, each tensor comes only from the file that the index names."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        sharded = (checkpoint.folder / INDEX).exists()
        index = checkpoint.json(INDEX).get("weight_map") if sharded else {}
        if not isinstance(index, dict) or not all(isinstance(x, str) for x in index.values()):
            checks.refuse(f"weight_map in {INDEX}", "an object of file names", index)
        files = sorted(set(index.values())) if sharded else ["model.safetensors"]
        for file in files:
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise ValueError(f"{INDEX} names {file}, which is outside the checkpoint")
        checkpoint.fetch(files)
        self._headers = {
            name: entry
            for file in files
            for name, entry in _read_header(checkpoint.folder / file).items()
            if not sharded or index.get(name) == file
        }
        if missing := index.keys() - self._headers.keys():
            name = min(missing)
            raise ValueError(f"{INDEX} puts the tensor {name} in {index[name]}, which lacks it")

    def names(self) -> set[str]:
        return set(self._headers)

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        if name not in self._headers:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        _, _, dtype, stored = self._headers[name]
        if dtype not in DTYPES:
            raise ValueError(f"the tensor {name} is {dtype}; only BF16, F16 and F32 are supported")
        if stored != shape:
            raise ValueError(f"the tensor {name} has shape {stored}; config.json implies {shape}")
        return np.dtype(DTYPES[dtype])

    def read(self, name: str, shape: Shape, start: int, stop: int) -> Array:
        # Read, not mapped: mapped pages would double the peak memory.
        entry, row = self._headers[name], math.prod(shape[1:])
        dtype = np.dtype(DTYPES[entry.dtype])
        offset = entry.offset + start * row * dtype.itemsize
        values = np.fromfile(entry.path, dtype, (stop - start) * row, offset=offset)
        return values.reshape(stop - start, *shape[1:])


def _read_header(path: Path) -> dict[str, _Entry]:
    """The library checks the file. It would map the tensors, so their offsets are kept."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118 (not a dict)
            return {
                name: _Entry(
                    path, file.tell() + x["data_offsets"][0], x["dtype"], tuple(x["shape"])
                )
                for name, x in entries.items()
            }
    except (SafetensorError, OSError) as error:
        raise ValueError(f"the weights file {path} is truncated or damaged: {error}") from None
