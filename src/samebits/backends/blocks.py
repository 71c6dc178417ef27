"""Quantised weights. Every kind of file is mapped onto this one description, without rounding.

A weight is `scale * scale_step * level - offset * offset_step`, computed in float32 from left to
right. A format leaves out the factors that it does not need.
"""

from collections import abc
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

BLOCK = 32  # inputs that share an offset, and whose activations share a scale
FACTORS = ("scales", "scale_steps", "offsets", "offset_steps")
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True, kw_only=True)
class BlockFormat:
    bits: Literal[4, 5, 6, 8]  # bits in a code
    zero: int = 0  # a level is its code minus this; an 8-bit code is a signed level
    # If set, a code's level is its value as this type.
    table: Literal["float4", "float8"] | None = None
    scale_type: Literal["float16", "bfloat16", "float32"] = "float16"  # also the type of offsets
    span: int = BLOCK  # inputs that share a scale and an offset: a power of two
    group: Literal[16, 32] = 32  # inputs that share a scale's step
    scale_steps: bool = False
    offsets: bool = False
    offset_steps: bool = False

    @property
    def levels(self) -> range:
        """The levels that a code can have, if they are integers."""
        if self.table == "float4":
            return range(min(FLOAT4_DOUBLED), max(FLOAT4_DOUBLED) + 1)
        return range(-128, 128) if self.bits == 8 else range(-self.zero, 2**self.bits - self.zero)

    def shared_by(self, factor: str) -> int:
        """How many inputs share one value of that factor."""
        return {"scale_steps": self.group, "offset_steps": BLOCK}.get(factor, self.span)

    def has(self, factor: str) -> bool:
        return factor == "scales" or getattr(self, factor)


OWN_FORMATS = {
    8: BlockFormat(bits=8, scale_type="bfloat16"),
    4: BlockFormat(bits=4, zero=8, scale_type="bfloat16"),
}


MXFP4 = BlockFormat(bits=4, table="float4", scale_type="bfloat16")


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """Quantised rows of a weight. Each array has an entry for each row, and the steps are int8."""

    format: BlockFormat
    codes: NDArray[np.uint8]
    scales: NDArray[Any]
    scale_steps: NDArray[Any] | None = None
    offsets: NDArray[Any] | None = None
    offset_steps: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return replace(self, **{name: values[rows] for name, values in self.arrays().items()})

    def arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("codes", *filter(self.format.has, FACTORS))}

    def levels(self) -> NDArray[Any]:
        if self.format.table == "float8":
            return self.codes.view(FLOAT8)
        if self.format.table == "float4":
            return np.array(FLOAT4_DOUBLED, np.int8)[self.codes]
        return self.codes.view(np.int8) - np.int8(self.format.zero)

    def widen(self) -> NDArray[np.float32]:
        values = self._product("scales", "scale_steps", 1) * self.levels().astype(np.float32)
        if self.format.offsets:
            values -= self._product("offsets", "offset_steps", 1)
        return values

    def convert(self, wanted: BlockFormat) -> "Blocks":
        """The same rows in a format that `common_format` gave."""
        if wanted == self.format:
            return self
        codes = (
            self.codes if wanted.table else (self.levels() + np.int8(wanted.zero)).view(np.uint8)
        )
        if _same_scales([wanted, self.format]):
            factors = {x: self._spread(x, wanted.shared_by(x)) for x in FACTORS if wanted.has(x)}
        else:
            factors = {"scales": self._product("scales", "scale_steps", BLOCK)}
            if wanted.offsets:
                factors["offsets"] = self._product("offsets", "offset_steps", BLOCK)
        return Blocks(format=wanted, codes=codes, **factors)

    def _spread(self, factor: str, inputs: int) -> NDArray[Any]:
        """A factor's values, repeated so that there is one for every `inputs` inputs."""
        if self.format.has(factor):
            return getattr(self, factor).repeat(self.format.shared_by(factor) // inputs, 1)
        shape = len(self), self.codes.shape[1] // inputs
        return (
            np.zeros(shape, self.scales.dtype) if factor == "offsets" else np.ones(shape, np.int8)
        )

    def _product(self, factor: str, steps: str, inputs: int) -> NDArray[np.float32]:
        return self._spread(factor, inputs).astype(np.float32) * self._spread(steps, inputs)


def mxfp4_scales(exponents: NDArray[np.uint8]) -> NDArray[Any]:
    """The scales for MXFP4's exponents. They are halved, since the levels are doubled."""
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 128).astype(ml_dtypes.bfloat16)


def join(pieces: abc.Sequence[Blocks]) -> Blocks:
    each = [piece.arrays() for piece in pieces]
    joined: Any = {name: np.concatenate([x[name] for x in each]) for name in each[0]}
    return replace(pieces[0], **joined)


def common_format(formats: abc.Collection[BlockFormat]) -> BlockFormat | None:
    """The smallest format that holds each of these exactly, for tensors that are stacked in one
    matrix.
    """
    if len(set(formats)) == 1:
        return next(iter(formats))
    if any(x.table == "float8" for x in formats):
        return None
    lowest, stop = min(x.levels.start for x in formats), max(x.levels.stop for x in formats)
    bits: Any = next((bits for bits in (4, 5, 6) if stop - lowest <= 2**bits), 8)
    common = BlockFormat(
        bits=bits, zero=0 if bits == 8 else -lowest, offsets=any(x.offsets for x in formats)
    )
    group: Any = min(x.group for x in formats)
    if not _same_scales(formats):
        return replace(common, scale_type="float32") if group == BLOCK else None
    one = next(iter(formats))
    steps: Any = {
        name: any(x.has(name) for x in formats) for name in ("scale_steps", "offset_steps")
    }
    return replace(common, scale_type=one.scale_type, span=one.span, group=group, **steps)


def _same_scales(formats: abc.Collection[BlockFormat]) -> bool:
    return len({(x.scale_type, x.span) for x in formats}) == 1
