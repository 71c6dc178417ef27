"""Reads a GGUF file's header.

The `gguf` package's own reader trusts the counts in it, and makes two arrays of every token.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .finding import MAGIC

VERSIONS = (2, 3)
UINT32, FLOAT32, STRING, ARRAY, UINT64 = 4, 6, 8, 9, 10
SCALARS = dict(enumerate("BbHhIif?")) | {UINT64: "Q", 11: "q", 12: "d"}  # as `struct` names them
MAX_VALUES = 1 << 23  # the most in a header; the largest vocabularies take a quarter
MAX_AXES = 4


class TensorInfo(NamedTuple):
    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]  # as NumPy orders it
    row_bytes: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        if (start := file.read(len(MAGIC))) != MAGIC:
            cause = "a Git LFS pointer" if start == b"vers" else "not a GGUF file"
            raise ValueError(f"{path} is {'truncated' if MAGIC.startswith(start) else cause}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(path, data).header()


class _Reader:
    """Reads header values.

    Each size is checked against the rest of the file before anything is allocated.
    """

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at, self._values_left = path, data, len(MAGIC), MAX_VALUES

    def header(self) -> Header:
        if (version := self._value(UINT32)) not in VERSIONS:
            kind = f"of version {version}" if version < 1 << 16 else "big-endian"
            raise ValueError(
                f"{self._path} is a GGUF file {kind}; only little-endian 2 and 3 are read"
            )
        tensors, keys = self._count(), self._count()
        metadata = {self._value(STRING): self._value(self._value(UINT32)) for _ in range(keys)}
        listed = [self._listed_tensor() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            self._refuse(f"its alignment is {alignment!r:.50}")
        start = self._at + -self._at % alignment
        found = {
            name: self._tensor(name, shape, kind, start + at) for name, shape, kind, at in listed
        }
        if len(found) < len(listed):
            self._refuse("two tensors have one name")
        return Header(metadata, found)

    def _listed_tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, axes = self._value(STRING), self._value(UINT32)
        if axes > MAX_AXES:
            self._refuse(f"the tensor {name:.200} has {axes} axes")
        shape = tuple(self._value(UINT64) for _ in range(axes))[::-1] or (1,)
        return name, shape, self._value(UINT32), self._value(UINT64)

    def _tensor(self, name: str, shape: tuple[int, ...], kind: int, offset: int) -> TensorInfo:
        import gguf  # slow to import

        if kind not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"in {self._path}, the tensor {name} has the unknown type {kind}")
        known = gguf.GGMLQuantizationType(kind)
        block, size = gguf.GGML_QUANT_SIZES[known]
        if shape[-1] % block or not all(shape):
            self._refuse(f"the tensor {name} cannot have the shape {shape} in {known.name}")
        if (end := offset + math.prod(shape) // block * size) > len(self._data):
            self._refuse(f"the tensor {name} ends at byte {end}, and the file at {len(self._data)}")
        return TensorInfo(self._path, offset, known.name, shape, shape[-1] // block * size)

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._string()
        if kind == ARRAY:
            return self._array(self._value(UINT32), self._count())
        if kind not in SCALARS:
            self._refuse(f"a value has the unknown type {kind}")
        [value] = struct.unpack(f"<{SCALARS[kind]}", self._take(struct.calcsize(SCALARS[kind])))
        # Recover the config's decimal: 1e-05, and not 9.99999975e-06.
        return float(str(np.float32(value))) if kind == FLOAT32 else value

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _array(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self._string() for _ in range(count)]
        if kind not in SCALARS:
            self._refuse(f"an array has entries of the type {kind}")
        layout = f"<{count}{SCALARS[kind]}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _count(self) -> int:
        count: int = self._value(UINT64)
        self._values_left -= count
        if count > len(self._data) - self._at or self._values_left < 0:
            self._refuse(f"its header announces {count} entries at byte {self._at - 8}")
        return count

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            self._refuse(f"its header goes on past its end, at byte {len(self._data)}")
        return self._data[start : self._at]

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(f"{self._path} is truncated or damaged: {cause}")
