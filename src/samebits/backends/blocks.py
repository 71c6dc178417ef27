"""Quantised weights. Every kind of file is mapped onto this one description, without rounding.

A weight is `scale * scale_step * level - offset * offset_step`, computed in float32 from left to
right. A format leaves out the factors that it does not need.
"""

from collections import abc
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray

BLOCK = 32  # inputs whose codes are stored together, and whose activations share a scale
FACTORS = ("scales", "scale_steps", "offsets", "offset_steps")
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
INT8 = range(-128, 128)
SPANS = (256, 128, 64, 32)


@dataclass(frozen=True, repr=False)
class Grid:
    """A codebook. A stored index picks an entry, which holds the codes of several inputs."""

    entries: bytes  # a byte for each code
    run: int  # the inputs of one entry: 4 or 8
    has_signs: bool  # whether each input also stores a bit of its own, the highest of its code

    def __repr__(self) -> str:
        return f"Grid({xxhash.xxh3_64_hexdigest(self.entries)}, {self.run}, {self.has_signs})"

    @property
    def codes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.entries, np.uint8).reshape(-1, self.run)

    @property
    def index_bits(self) -> int:
        return (len(self.codes) - 1).bit_length()


@dataclass(frozen=True, kw_only=True)
class BlockFormat:
    bits: Literal[2, 3, 4, 5, 6, 8]  # bits in a code
    zero: int = 0  # a level is its code minus this; an 8-bit code is a signed level
    # If set, a code's level is its value as this type, or its entry in these 16 levels.
    table: Literal["float4", "float8"] | tuple[int, ...] | None = None
    scale_type: Literal["float16", "bfloat16", "float32"] = "float16"  # also the type of offsets
    span: int = BLOCK  # inputs that share a scale and an offset: a power of two
    group: Literal[16, 32] = 32  # inputs that share a scale's step
    scale_steps: bool = False
    offsets: bool = False
    offset_steps: bool = False
    # The remaining fields serve the low-bit types.
    steps: range | Literal["float8"] = field(default=INT8, repr=False)  # the values of a step
    offset_group: Literal[16, 32] = field(default=32, repr=False)  # inputs that share its step
    grid: Grid | None = field(default=None, repr=False)

    def __str__(self) -> str:
        """The text that fingerprints hash. A low-bit field shows only if it is set."""
        later = (x for x in fields(self) if not x.repr and getattr(self, x.name) != x.default)
        return repr(self) + "".join(f" {x.name}={getattr(self, x.name)}" for x in later)

    @property
    def is_basic(self) -> bool:
        """Whether the format uses nothing that only the low-bit types need."""
        return self.bits >= 4 and not isinstance(self.table, tuple) and str(self) == repr(self)

    @property
    def listed_levels(self) -> tuple[int, ...] | None:
        """Each code's level, if a table of integers gives it."""
        if isinstance(self.table, str):
            return FLOAT4_DOUBLED if self.table == "float4" else None
        return self.table

    @property
    def levels(self) -> range:
        """The levels that a code can have, if they are integers."""
        if listed := self.listed_levels:
            return range(min(listed), max(listed) + 1)
        return INT8 if self.bits == 8 else range(-self.zero, 2**self.bits - self.zero)

    def shared_by(self, factor: str) -> int:
        """How many inputs share one value of that factor."""
        return {"scale_steps": self.group, "offset_steps": self.offset_group}.get(factor, self.span)

    def has(self, factor: str) -> bool:
        return factor == "scales" or getattr(self, factor)


OWN_FORMATS = {
    8: BlockFormat(bits=8, scale_type="bfloat16"),
    4: BlockFormat(bits=4, zero=8, scale_type="bfloat16"),
}
MXFP4 = BlockFormat(bits=4, table="float4", scale_type="bfloat16")
MXFP8 = BlockFormat(bits=8, table="float8", scale_type="bfloat16")


def nvfp4_format(inputs: int) -> BlockFormat:
    """NVFP4 for rows of whole blocks. The tensor's factor is the scale of every span."""
    span = next(span for span in SPANS if inputs % span == 0)
    return replace(
        MXFP4, scale_type="float32", span=span, group=16, scale_steps=True, steps="float8"
    )


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """Quantised rows of a weight. Each array has an entry for each row. Steps take a byte each."""

    format: BlockFormat
    codes: NDArray[Any]  # a byte for each input; or with a grid, its indices
    signs: NDArray[np.uint8] | None = None  # a grid's, eight to a byte from the lowest bit
    scales: NDArray[Any]
    scale_steps: NDArray[Any] | None = None
    offsets: NDArray[Any] | None = None
    offset_steps: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return replace(self, **{name: values[rows] for name, values in self.arrays().items()})

    def arrays(self) -> dict[str, Any]:
        names = ("codes", "signs", *filter(self.format.has, FACTORS))
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    def levels(self) -> NDArray[Any]:
        codes = self.codes
        if grid := self.format.grid:
            codes = grid.codes[codes].reshape(len(self), -1)
        if self.signs is not None:
            codes = codes | np.unpackbits(self.signs, axis=1, bitorder="little") << 3
        if self.format.table == "float8":
            return codes.view(FLOAT8)
        if listed := self.format.listed_levels:
            return np.array(listed, np.int8)[codes]
        return codes.view(np.int8) - np.int8(self.format.zero)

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
        shape = len(self), self.scales.shape[1] * self.format.span // inputs
        return (
            np.zeros(shape, self.scales.dtype) if factor == "offsets" else np.ones(shape, np.int8)
        )

    def _product(self, factor: str, steps: str, inputs: int) -> NDArray[np.float32]:
        values, times = (self._spread(x, inputs).astype(np.float32) for x in (factor, steps))
        return values * times


def mxfp4_scales(exponents: NDArray[np.uint8]) -> NDArray[Any]:
    """The scales for MXFP4's exponents. They are halved, since the levels are doubled."""
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 128).astype(ml_dtypes.bfloat16)


def nvfp4_blocks(codes: NDArray[Any], steps: NDArray[Any], factors: NDArray[Any]) -> Blocks:
    """NVFP4 rows, each with its tensor's factor. That is halved, since the levels are doubled."""
    form, halved = nvfp4_format(codes.shape[1]), factors.astype(np.float32) / 2
    scales = halved[:, None].repeat(codes.shape[1] // form.span, 1)
    return Blocks(format=form, codes=codes, scales=scales, scale_steps=steps.view(FLOAT8))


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
    if any(x.table == "float8" or not x.is_basic for x in formats):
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
