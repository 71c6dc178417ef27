"""GGUF's tensor types, as blocks or as floats."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...backends.blocks import MXFP4, BlockFormat, Blocks, mxfp4_scales
from ...backends.ops import BFLOAT16, Array, Piece
from ..tensors.matrices import StoredMatrix
from .header import TensorInfo

FLOATS = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": BFLOAT16}
WITH_STEPS = BlockFormat(bits=4, span=256, scale_steps=True, offsets=True, offset_steps=True)


class Type(NamedTuple):
    format: BlockFormat
    fields: str  # a block's fields in order; each is a float16, or gives its bytes after a colon
    decode: Callable[[Any], dict[str, Array]]

    def blocks(self, data: Array) -> Blocks:
        names = (field.partition(":") for field in self.fields.split())
        layout = [(name, "u1", (int(size),)) if size else (name, "<f2") for name, _, size in names]
        arrays = self.decode(data.view(layout).ravel())
        rows = {name: values.reshape(len(data), -1) for name, values in arrays.items()}
        return Blocks(format=self.format, **rows)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Unpack values of `bits` bits.

    Each run of bytes holds one run of values in its lowest bits, the next run above those, and so
    on.
    """
    runs = np.ascontiguousarray(packed).view(np.uint64).reshape(len(packed), -1, 1, run // 8)
    shifts = np.arange(0, 8, bits, dtype=np.uint64)[:, None]
    mask = np.uint64(0x0101010101010101 * (2**bits - 1))
    return (runs >> shifts & mask).view(np.uint8).reshape(len(packed), -1)


def _small(block: Any) -> dict[str, Array]:
    """Unpack a Q4_0, Q4_1, Q5_0 or Q5_1 block."""
    found = {"codes": _spread(block["low"], 4, 16), "scales": block["scale"]}
    if "high" in block.dtype.names:
        found["codes"] |= np.unpackbits(block["high"], axis=1, bitorder="little") * np.uint8(16)
    if "least" in block.dtype.names:
        found["offsets"] = -block["least"]
    return found


def _with_steps(block: Any) -> dict[str, Array]:
    """Unpack a Q4_K or Q5_K block.

    It has eight 6-bit sub-scales, and the last four keep their top bits in the first four's bytes.
    """
    codes = _spread(block["low"], 4, 32)
    if "high" in block.dtype.names:
        codes |= _spread(block["high"], 1, 32) * np.uint8(16)
    found = {"codes": codes, "scales": block["scale"], "offsets": block["offset"]}
    for nth, name in enumerate(("scale_steps", "offset_steps")):
        first, low = block["steps"][:, 4 * nth : 4 * nth + 4], block["steps"][:, 8:] >> 4 * nth & 15
        found[name] = np.hstack([first & 63, first >> 6 << 4 | low]).view(np.int8)
    return found


def _q6_k(block: Any) -> dict[str, Array]:
    codes = _spread(block["low"], 4, 64) | _spread(block["high"], 2, 32) * np.uint8(16)
    return {"codes": codes, "scales": block["scale"], "scale_steps": block["steps"].view(np.int8)}


def _q8_0(block: Any) -> dict[str, Array]:
    return {"codes": block["codes"], "scales": block["scale"]}


def _mxfp4(block: Any) -> dict[str, Array]:
    return {"codes": _spread(block["low"], 4, 16), "scales": mxfp4_scales(block["power"])}


COMPACT = {
    "Q8_0": Type(BlockFormat(bits=8), "scale codes:32", _q8_0),
    "Q4_0": Type(BlockFormat(bits=4, zero=8), "scale low:16", _small),
    "Q4_1": Type(BlockFormat(bits=4, offsets=True), "scale least low:16", _small),
    "Q5_0": Type(BlockFormat(bits=5, zero=16), "scale high:4 low:16", _small),
    "Q5_1": Type(BlockFormat(bits=5, offsets=True), "scale least high:4 low:16", _small),
    "Q4_K": Type(WITH_STEPS, "scale offset steps:12 low:128", _with_steps),
    "Q5_K": Type(replace(WITH_STEPS, bits=5), "scale offset steps:12 high:32 low:128", _with_steps),
    "Q6_K": Type(
        BlockFormat(bits=6, zero=32, span=256, group=16, scale_steps=True),
        "low:128 high:64 steps:16 scale",
        _q6_k,
    ),
    "MXFP4": Type(MXFP4, "power:1 low:16", _mxfp4),
}


class GgufMatrix(StoredMatrix):
    def __init__(self, name: str, info: TensorInfo) -> None:
        self._name, self._info, self.row_bytes = name, info, info.row_bytes
        self.shape = math.prod(info.shape[:-1]), info.shape[-1]
        if info.type in FLOATS:
            self.dtype = FLOATS[info.type]
            return
        self.quantized_as = info.type
        if info.type in COMPACT:
            self.format = COMPACT[info.type].format
        else:
            # Raises for a type that cannot be read.
            self._widen(np.zeros((1, info.row_bytes), np.uint8))

    def take(self, rows: Array) -> Piece:
        # Read, not mapped: mapped pages would double the peak memory.
        info, first, count = self._info, int(rows.min()), int(np.ptp(rows)) + 1
        start = info.offset + first * info.row_bytes
        data = np.fromfile(info.path, np.uint8, count * info.row_bytes, offset=start)
        data = data.reshape(count, info.row_bytes)[rows - first]
        if info.type in FLOATS:
            return data.view(self.dtype)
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
