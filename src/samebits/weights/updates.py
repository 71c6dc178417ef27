"""New values for a loaded model's tensors: first checked and rounded, and only then written."""

import os
import sys
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from ..backends.base import Backend
from ..backends.specs import BFLOAT16, Array, Matrix, Vector
from ..checkpoints.files import Files
from ..checkpoints.tensors.names import spellings
from ..checkpoints.tensors.stored import StoredTensors
from ..util import checks
from .ledger import Binding, Ledger
from .replay import Replay


def tensors_in(folder: str | os.PathLike[str]) -> Iterator[tuple[str, Array]]:
    if not os.path.isdir(os.path.expanduser(folder)):
        raise ValueError(f"{folder} is not a folder")
    files = Files(folder)
    return StoredTensors(files, files.json("config.json").get("transformers_weights")).items()


def named_tensors(given: Any) -> Iterator[tuple[str, Any]]:
    """The pairs of a dict, or of an iterable of (name, tensor) pairs."""
    if not isinstance(given, Mapping) and not checks.is_list_like(given):
        checks.refuse("the weights", "a folder, a dict, or (name, tensor) pairs", given)
    for pair in given.items() if isinstance(given, Mapping) else given:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            checks.refuse("each of the weights", "a (name, tensor) pair", pair)
        yield checks.text("a tensor's name", pair[0]), pair[1]


def stage(ledger: Ledger, given: Any) -> dict[str, Array]:
    """Check and round an update.

    Returns each tensor under its ledger name, in the type that it was loaded in.
    """
    lasts = isinstance(given, Mapping | list | tuple)  # an iterator may fill one buffer again
    staged: dict[str, Array] = {}
    given_names: dict[str, str] = {}
    for pair in named_tensors(given):
        for name, values in _parts(ledger, *pair):
            if name in staged and not np.array_equal(_words(staged[name]), _words(values)):
                first = given_names[name]
                raise ValueError(
                    f"the update has {first} twice, with other values"
                    if first == pair[0]
                    else f"{pair[0]} differs from {first}, which is the same tensor"
                )
            given_names.setdefault(name, pair[0])
            staged.setdefault(name, values if lasts else values.copy())
    if not staged:
        raise ValueError("the update has none of the model's tensors")
    return staged


def to_array(name: str, tensor: Any, dtype: np.dtype[Any]) -> Array:
    """A PyTorch or NumPy tensor as an array, rounded as a load would.

    It may share the tensor's memory.
    """
    torch = sys.modules.get("torch")  # whoever has such a tensor has imported it
    if torch and isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
        rounded = tensor.detach().to("cpu", getattr(torch, dtype.name)).contiguous()
        values = rounded.flatten().view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
    elif isinstance(tensor, np.ndarray) and (tensor.dtype.kind == "f" or tensor.dtype == BFLOAT16):
        with np.errstate(over="ignore"):
            narrowed = tensor if tensor.dtype == dtype else tensor.astype(np.float32, copy=False)
            values = np.ascontiguousarray(narrowed, dtype)
    else:
        checks.refuse(f"the tensor {name}", "floats, from PyTorch or NumPy", tensor)
    if not _is_finite(values):
        raise ValueError(f"the tensor {name} has a NaN, or a value too large for {dtype.name}")
    return values


def _parts(ledger: Ledger, given_name: str, tensor: Any) -> list[tuple[str, Array]]:
    """The ledger's tensors that a given tensor holds: itself, or each expert's part of a stack."""
    if (name := ledger.find(given_name)) is None:
        _refuse_other_table(ledger, given_name, tensor)
        return []
    if parts := ledger.joined.get(name):
        pieces = np.array_split(to_array(given_name, tensor, np.dtype(np.float32)), len(parts))
        return [x for pair in zip(parts, pieces, strict=True) for x in _parts(ledger, *pair)]
    name, experts = ledger.tied.get(name, name), ledger.stacks.get(name, [])
    shape, dtype = ledger.kinds[experts[0].name if experts else name]
    stacks = {source.name: source.stack for source in experts if source.stack}
    shape = next((stack.shape for stack in stacks.values()), shape)
    values = to_array(given_name, tensor, dtype)
    if values.shape != shape:
        raise ValueError(
            f"the tensor {given_name} has shape {values.shape}; the model's is {shape}"
        )
    if not stacks:
        return [(name, values)]
    return [(expert_name, values[x.expert, x.rows]) for expert_name, x in stacks.items()]


def _refuse_other_table(ledger: Ledger, given_name: str, tensor: Any) -> None:
    for name, table in product(spellings(given_name), ledger.disk_tables.values()):
        is_part = name == table.name or name in table.shards
        if is_part and not table.holds(name, to_array(name, tensor, table.dtype)):
            raise ValueError(
                f"the update changes {given_name}, which is read from the checkpoint's files as "
                "it is needed; save the model, and load it again"
            )


def _words(values: Array) -> Array:
    return values.ravel().view(f"u{values.itemsize}")


def _is_finite(values: Array) -> bool:
    """Whether all values are finite.

    It tests the bits, which is many times faster for 16-bit types.
    """
    words, [infinity] = _words(values), _words(np.array([np.inf], values.dtype))
    sign = 1 << (8 * words.itemsize - 1)
    largest_positive = words.view(f"i{words.itemsize}").max(initial=0)
    return bool(largest_positive < int(infinity) and words.max(initial=0) < sign + int(infinity))


class Rewriting(Replay):
    """A reader that writes staged tensors into the loaded model, as a constructor runs on it."""

    def __init__(
        self, loaded: Ledger, backend: Backend, bits: int | None, staged: dict[str, Array]
    ) -> None:
        super().__init__(loaded, backend, bits)
        self._staged = staged

    def floats(self, name: str, *shape: int) -> Array:
        values = self._loaded.floats[self._prefix + name]
        if self._prefix + name in self._staged:
            values[...] = self._staged[self._prefix + name]
        return values

    def vector(self, values: Array) -> Vector:
        self._backend.write_vector(vector := next(self._vectors), values.astype(np.float32))
        return vector

    def _matrix(self, binding: Binding) -> Matrix:
        matrix = next(self._matrices)
        for source, rows in binding.places():
            if source.name in self._staged:
                values = source.arrange(self._staged[source.name])
                self._backend.write_rows(
                    matrix, rows, [values.astype(matrix.spec.dtype, copy=False)]
                )
        if binding.bias is not None:
            self._backend.write_bias(matrix, binding.bias)
        return matrix
