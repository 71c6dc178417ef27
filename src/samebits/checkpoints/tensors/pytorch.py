"""Finds the tensors in a file from `torch.save`, a zip of a pickle and raw data."""

import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

from .base import Shape, TensorEntry

STORAGES = {
    "BFloat16Storage": ("BF16", 2),
    "HalfStorage": ("F16", 2),
    "FloatStorage": ("F32", 4),
    "DoubleStorage": ("F64", 8),
    "LongStorage": ("I64", 8),
}


def read_entries(path: Path) -> dict[str, TensorEntry]:
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as raw:
            members = {x.filename.partition("/")[2]: x for x in archive.infolist()}
            with archive.open(members["data.pkl"]) as file:
                loaded = _Unpickler(file, members, raw).load()
        return {name: TensorEntry(path, *place) for name, place in loaded.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"cannot read the weights file {path} ({error}); if it is whole, load it with "
            "transformers and save it again"
        ) from None


class _Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing, since a pickle may name any function.

    It returns each tensor's location.
    """

    def __init__(self, file: IO[bytes], members: dict[str, zipfile.ZipInfo], raw: IO[bytes]):
        super().__init__(file)
        self._members, self._raw = members, raw

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _place(*arguments[:4])  # a pickle can edit what it gets
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name.endswith("Storage"):
                return STORAGES.get(name, (name, 1))
        raise ValueError(f"it needs {module}.{name}, and code in a checkpoint is never run")

    def persistent_load(self, saved: Any) -> tuple[int, int, str, int]:
        _, (dtype, width), key, *_ = saved
        member = self._members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        self._raw.seek(member.header_offset + 26)  # the lengths of the two fields before the data
        padding = sum(struct.unpack("<HH", self._raw.read(4)))
        return self._raw.tell() + padding, member.file_size, dtype, width


def _place(storage: Any, first: int, shape: Shape, strides: Shape) -> tuple[int, str, Shape]:
    start, size, dtype, width = storage
    if any(shape[i] > 1 and x != math.prod(shape[i + 1 :]) for i, x in enumerate(strides)):
        raise ValueError("a tensor is not contiguous")
    if not 0 <= first <= size // width - math.prod(shape):
        raise ValueError("a tensor lies outside its storage")
    return start + first * width, dtype, tuple(shape)
