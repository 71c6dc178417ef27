"""GGUF's tensor types, as blocks or as floats."""

import math
from typing import Any

import numpy as np

from ...backends.blocks import nvfp4_blocks, nvfp4_format
from ...backends.specs import BFLOAT16, Array, Piece
from ..tensors.matrices import StoredMatrix, read_rows
from .block_types import COMPACT, spread
from .header import TensorInfo

FLOATS = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": BFLOAT16}
PLAIN: dict[str, Any] = FLOATS | {"I32": np.dtype("<i4"), "I64": np.dtype("<i8")}


class GgufMatrix(StoredMatrix):
    def __init__(self, name: str, info: TensorInfo) -> None:
        self._name, self._info, self.row_bytes = name, info, info.row_bytes
        self.shape, self.files = (math.prod(info.shape[:-1]), info.shape[-1]), (info.path,)
        if info.type in PLAIN:
            self.dtype = PLAIN[info.type]
            return
        self.quantized_as = info.type
        # NVFP4's factor for the tensor, or one for each of its experts.
        self.factors = np.ones(1, np.float32)
        if info.type == "NVFP4":
            self.format = nvfp4_format(self.shape[1])
        elif info.type in COMPACT:
            self.format = COMPACT[info.type].format
        else:
            # Raises for a type that cannot be read.
            self._widen(np.zeros((1, info.row_bytes), np.uint8))

    def take(self, rows: Array) -> Piece:
        info = self._info
        data = read_rows(info.path, info.offset, info.row_bytes, rows)
        if info.type in PLAIN:
            return data.view(self.dtype)
        if info.type == "NVFP4":
            return _nvfp4(data, self.factors[rows * len(self.factors) // len(self)])
        return COMPACT[info.type].blocks(data) if self.format else self._widen(data)

    def _widen(self, data: Array) -> Array:
        import gguf  # slow to import

        try:
            return gguf.dequantize(data, gguf.GGMLQuantizationType[self._info.type])
        except NotImplementedError:
            raise ValueError(
                f"in {self._info.path}, the tensor {self._name} has the type {self._info.type}, "
                "which the gguf package cannot read"
            ) from None


def _nvfp4(data: Array, factors: Array) -> Piece:
    """Rows of NVFP4. A step has no sign, and the one that would be NaN is 0."""
    blocks = data.reshape(-1, 36)
    steps = np.where(blocks[:, :4] == 0x7F, 0, blocks[:, :4] & 0x7F).reshape(len(data), -1)
    return nvfp4_blocks(spread(blocks[:, 4:], 4, 8).reshape(len(data), -1), steps, factors)
