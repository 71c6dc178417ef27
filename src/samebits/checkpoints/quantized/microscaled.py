"""Small floats with a scale for every 16 or 32 inputs: NVFP4, MXFP4 and MXFP8 in safetensors."""

import math

import ml_dtypes
import numpy as np

from ...backends.blocks import (
    BLOCK,
    FLOAT8,
    MXFP4,
    MXFP8,
    Blocks,
    mxfp4_scales,
    nvfp4_blocks,
    nvfp4_format,
)
from ...backends.specs import Array, Piece
from ..tensors.matrices import StoredMatrix
from .modules import Parts, unpack

EXPONENTS = ("U8", "F8_E8M0")  # the types of a scale that is a power of two


def is_microscaled(parts: Parts, may_be_mxfp8: bool) -> bool:
    """Whether `Microscaled` reads a module.

    Exponents beside 8-bit floats may also be FP8's own scales, so the config must allow MXFP8.
    """
    if "weight_scale" not in parts and "weight_scale_inv" not in parts:
        return False
    codes, scales = (parts.entry(name) for name in _names(parts))
    is_by_rows = codes.shape[:-1] == scales.shape[:-1]
    return codes.dtype == "U8" or (may_be_mxfp8 and is_by_rows and scales.dtype in EXPONENTS)


def _names(parts: Parts) -> tuple[str, str]:
    return (
        "weight_packed" if "weight_packed" in parts else "weight",
        "weight_scale" if "weight_scale" in parts else "weight_scale_inv",
    )


class Microscaled(StoredMatrix):
    """The weights of one module, or of all of a layer's experts, in a format with block scales.

    In 4 bits, a byte holds two neighbouring inputs.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts, (codes, scales) = parts, (parts.entry(name) for name in _names(parts))
        kinds = {
            ("U8", "F8_E4M3"): ("NVFP4", 2, 16),
            **{("U8", kind): ("MXFP4", 2, BLOCK) for kind in EXPONENTS},
            **{("F8_E4M3", kind): ("MXFP8", 1, BLOCK) for kind in EXPONENTS},
        }
        if (codes.dtype, scales.dtype) not in kinds:
            raise ValueError(
                f"{codes.dtype} weights with {scales.dtype} scales are not implemented"
            )
        self.quantized_as, in_a_byte, group = kinds[codes.dtype, scales.dtype]
        self.shape = math.prod(codes.shape[:-1]), codes.shape[-1] * in_a_byte
        if scales.shape != (*codes.shape[:-1], self.shape[1] / group) or self.shape[1] % BLOCK:
            raise ValueError(f"their shapes disagree, or a row is not whole blocks of {BLOCK}")
        if self.quantized_as == "NVFP4":
            self.format, self._factors = nvfp4_format(self.shape[1]), _tensor_factors(parts)
            if len(self._factors) not in (1, math.prod(codes.shape[:-2])):
                raise ValueError("there is not one factor for the tensor, or for each expert")
        else:
            self.format = MXFP4 if in_a_byte == 2 else MXFP8
        self.row_bytes = parts.bytes / len(self)

    def take(self, rows: Array) -> Piece:
        codes, scales = (
            self.parts[x].view(np.uint8).reshape(len(self), -1)[rows] for x in _names(self.parts)
        )
        floats = {"NVFP4": scales, "MXFP8": codes}.get(str(self.quantized_as))
        if floats is not None and np.isnan(floats.view(FLOAT8)).any():
            raise ValueError(f"the tensor {self.parts.module}weight holds a NaN")
        if self.format == MXFP8:
            powers = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
            return Blocks(format=MXFP8, codes=codes, scales=powers.astype(ml_dtypes.bfloat16))
        codes = unpack(codes, 4, self.shape[1])
        if self.format == MXFP4:
            return Blocks(format=MXFP4, codes=codes, scales=mxfp4_scales(scales))
        return nvfp4_blocks(codes, scales, self._factors[rows * len(self._factors) // len(self)])


def _tensor_factors(parts: Parts) -> Array:
    """NVFP4's factor for the tensor, or for each expert, as one of three makers stores it."""

    def floats(name: str) -> Array:
        return parts[name].astype(np.float32).ravel()

    with np.errstate(all="ignore"):
        if "weight_amax" in parts:  # Inkling
            factors = floats("weight_amax") / floats("weight_outer_scale_denominator")
        elif "weight_global_scale" in parts:  # compressed-tensors
            factors = np.float32(1) / floats("weight_global_scale")
        else:  # ModelOpt
            factors = floats("weight_scale_2")
    if not np.isfinite(factors).all():
        raise ValueError("the tensor's factor is not finite")
    return factors
