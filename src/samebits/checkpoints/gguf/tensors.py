"""A GGUF file's tensors, under transformers' names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np

from ...backends.specs import Array
from ..config.settings import Settings
from ..tensors.base import Shape
from ..tensors.matrices import StoredMatrix
from .described import Described
from .moving import MOVES
from .names import head_name, usual_name
from .types import GgufMatrix
from .undoing import Layer, undo

IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
NVFP4_SCALES = ("scale", "input_scale")  # the tensor's factor, and one for activations
# Read as floats, though some have several axes.
SMALL = re.compile(r"(norm|conv|conv1d(_[qkv])?)\.weight$|\.bias$|^ssm_[ad]$")


class GgufTensors:
    def __init__(
        self,
        file: Described,
        config: Settings,
        others: Iterable[tuple[str, Array | StoredMatrix]] = (),
    ) -> None:
        """`others` are an image encoder's tensors."""
        self._file, self._tensors = file.name, dict(others)
        kind = config.get("model_type")
        for index, layer in _by_layer(file, range(file.layers)).items():
            with _fitting(file, f"layer {index}'s tensors"):
                undo(layer, config)
            for name, tensor in layer.items():
                if not (usual := usual_name(kind, name, index)):
                    raise ValueError(f"{file.name} has the tensor {name}, which is not implemented")
                self._add(usual, tensor, config)
        # The model runs without its draft head, whose loader reports any tensor that is missing.
        with suppress(ValueError), _fitting(file, "the draft head's tensors"):
            for layer in _by_layer(file, range(file.layers, file.layers + 1)).values():
                undo(layer, config)
                for name, tensor in layer.items():
                    self._add(head_name(kind, name), tensor, config)
        if move := MOVES.get(config.get("model_type")):
            with _fitting(file, "the tensors"):
                move(self._tensors, config)

    def names(self) -> Set[str]:
        return self._tensors.keys()

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        if (tensor := self._tensors.get(name)) is None:
            raise ValueError(f"{self._file} lacks the tensor for {name}")
        if math.prod(tensor.shape) != math.prod(shape):
            raise ValueError(
                f"in {self._file}, the tensor for {name} has shape {tensor.shape}; its metadata "
                f"implies {shape}"
            )
        return tensor.dtype

    def read(self, name: str, shape: Shape, start: int, stop: int, row: Shape) -> Array:
        tensor = self._tensors[name]
        if isinstance(tensor, StoredMatrix):
            return tensor.floats(start, stop)
        return tensor.reshape(-1, *row)[start:stop]

    def rows(self, name: str, shape: Shape) -> StoredMatrix:
        self.dtype(name, shape)
        return cast(StoredMatrix, self._tensors[name])

    def matrix(self, name: str) -> StoredMatrix | None:
        tensor = self._tensors.get(name)
        return tensor if isinstance(tensor, StoredMatrix) else None

    def _add(self, name: str, tensor: Any, config: Settings) -> None:
        count = config.size("num_local_experts") if "{expert}" in name else 1
        each = len(tensor) // count
        for expert in range(min(count, len(tensor))):
            part = tensor[expert * each : (expert + 1) * each] if count > 1 else tensor
            self._tensors[name.replace("{expert}", str(expert))] = part


@contextmanager
def _fitting(file: Described, tensors: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, IndexError, KeyError, OverflowError, ValueError) as error:
        raise ValueError(f"in {file.name}, {tensors} do not fit the metadata: {error!r}") from None


def _by_layer(file: Described, blocks: range) -> dict[int | None, Layer]:
    """The tensors of these blocks. Those outside all blocks come with the first, under None."""
    layers = defaultdict[int | None, Layer](dict)
    for name, info in file.tensors.items():
        module, _, part = name.rpartition(".")
        weight = file.tensors.get(f"{module}.weight")
        if part in NVFP4_SCALES and weight and weight.type == "NVFP4":
            continue
        match = re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name)
        index, inner_name = (int(match[1]), match[2]) if match else (None, name)
        if name not in IN_THE_CONFIG and (index or 0) in blocks:
            matrix = GgufMatrix(name, info)
            if info.type == "NVFP4" and (factors := file.tensors.get(f"{module}.scale")):
                matrix.factors = GgufMatrix(f"{module}.scale", factors).floats().ravel()
                if len(matrix.factors) not in (1, math.prod(info.shape[:-2])):
                    raise ValueError(f"in {file.name}, {module}.scale does not fit its weight")
            is_small = len(info.shape) == 1 or SMALL.search(inner_name)
            layers[index][inner_name] = matrix.floats().reshape(info.shape) if is_small else matrix
    if file.architecture == "gemma4":  # its converter folds these scales into NVFP4's factors
        for layer in layers.values():
            if router := layer.get("ffn_gate_inp.weight"):
                layer.setdefault("ffn_down_exps.scale", np.ones(len(router), np.float32))
    return layers
