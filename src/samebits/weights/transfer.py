"""Tensors on their way to another process, as the bytes of a safetensors file."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.specs import Array
from ..checkpoints.tensors.safetensors import read_entries
from ..checkpoints.tensors.stored import DTYPES as FLOATS
from ..util import checks
from .updates import named_tensors

# A state_dict may also hold counters and masks.
OTHERS = {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "?"}
DTYPES = {name: np.dtype(dtype) for name, dtype in (FLOATS | OTHERS).items()}
DTYPE_NAMES = {dtype.name: name for name, dtype in DTYPES.items()}
PIECE = 1 << 22  # bytes


def encode_tensors(given: Any) -> Iterator[memoryview]:
    """The file's bytes in pieces, from a dict or from (name, tensor) pairs.

    The header comes first and needs every shape, so an iterator's tensors are copied: it may fill
    one buffer again. Parameters are not copied, and a device's tensors are fetched one at a time.
    """
    lasts, tensors = isinstance(given, Mapping | list | tuple), dict[str, Any]()
    for name, tensor in named_tensors(given):
        if name in tensors:
            raise ValueError(f"the update has {name} twice")
        if _dtype_name(tensor) not in DTYPE_NAMES:
            checks.refuse(f"the tensor {name}", "floats, from PyTorch or NumPy", tensor)
        is_stable = lasts or type(tensor).__name__ == "Parameter"
        tensors[name] = tensor if is_stable else _as_array(tensor).copy()
    header, end = {}, 0
    # The widest types come first, so that every tensor is aligned.
    for name, tensor in (ordered := sorted(tensors.items(), key=lambda x: -x[1].itemsize)):
        header[name] = {"dtype": DTYPE_NAMES[_dtype_name(tensor)], "shape": list(tensor.shape)}
        header[name]["data_offsets"] = [end, end := end + tensor.nbytes]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for _, tensor in ordered:
        data = _as_array(tensor).reshape(-1).view(np.uint8).data
        yield from (data[start : start + PIECE] for start in range(0, len(data), PIECE))


class ReceivedTensors(Mapping[str, Array]):
    """The tensors of such a file. It is mapped on first use, so only its path is pickled."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._tensors: dict[str, Array] | None = None

    def __getitem__(self, name: str) -> Array:
        return self._mapped()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._mapped())

    def __len__(self) -> int:
        return len(self._mapped())

    def _mapped(self) -> dict[str, Array]:
        if self._tensors is None:
            try:
                entries = read_entries(Path(self._path))
            except ValueError as error:
                cause = str(error).partition("damaged: ")[2]
                raise ValueError(f"the tensors are not a whole safetensors file: {cause}") from None
            if other := next((x.dtype for x in entries.values() if x.dtype not in DTYPES), None):
                raise ValueError(f"a tensor is {other}; supported: {', '.join(FLOATS)}")
            data = np.memmap(self._path, np.uint8, "r")
            self._tensors = {
                name: np.ndarray(x.shape, DTYPES[x.dtype], data, x.offset)
                for name, x in entries.items()
            }
        return self._tensors


def _dtype_name(tensor: Any) -> str:
    return str(getattr(tensor, "dtype", None)).removeprefix("torch.")


def _as_array(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor if tensor.flags.c_contiguous else tensor.copy()
    data = tensor.detach().cpu().contiguous().flatten().view(sys.modules["torch"].uint8).numpy()
    return data.view(DTYPES[DTYPE_NAMES[_dtype_name(tensor)]]).reshape(tensor.shape)
