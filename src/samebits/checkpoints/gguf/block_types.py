"""GGUF's quantised types, each as a `BlockFormat` and the way to unpack its blocks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...backends.blocks import MXFP4, BlockFormat, Blocks, Grid, mxfp4_scales
from ...backends.specs import Array

WITH_STEPS = BlockFormat(bits=4, span=256, scale_steps=True, offsets=True, offset_steps=True)
LOW_BIT = BlockFormat(bits=4, span=256, scale_steps=True)
# Its scale is a float16 over a power of two, which only a float32 always holds.
GRIDDED = replace(LOW_BIT, scale_type="float32", steps=range(1, 32, 2))
NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Eight signs, from the seven that are stored: the eighth makes the number of minuses even.
EVEN_SIGNS = np.array([x | (x.bit_count() & 1) << 7 for x in range(128)], np.uint8)


@dataclass(frozen=True)
class Type:
    base: BlockFormat
    # A block's fields in order. Each is a float16, or gives its count and type after a colon.
    fields: str
    decode: Callable[[Any], dict[str, Array]]
    grid_of: str | None = None  # the type whose grid, in the gguf package, this one uses

    @functools.cached_property
    def format(self) -> BlockFormat:
        return _with_grid(self.base, self.grid_of) if self.grid_of else self.base

    def blocks(self, data: Array) -> Blocks:
        names = (field.partition(":") for field in self.fields.split())
        layout = [
            (x, f"<{kind[-2:]}", (int(kind[:-2]),)) if kind else (x, "<f2") for x, _, kind in names
        ]
        arrays = self.decode(data.view(layout).ravel())
        rows: Any = {name: values.reshape(len(data), -1) for name, values in arrays.items()}
        return Blocks(format=self.format, **rows)


def _with_grid(form: BlockFormat, name: str) -> BlockFormat:
    import gguf  # slow to import

    source = getattr(gguf.quants, name)
    source.init_grid()
    values = source.grid.reshape(source.grid_shape).astype(np.int8)
    if has_signs := values.min() > 0:
        levels = np.unique(values)
        table = np.r_[np.resize(levels, 8), -np.resize(levels, 8)]
    else:  # IQ1 moves an entry up or down by an eighth, which becomes the index's highest bit
        values = np.vstack([8 * values + 1, 8 * values - 1])
        table = np.resize(levels := np.unique(values), 16)
    entries = np.searchsorted(levels, values).astype(np.uint8).tobytes()
    return replace(
        form, table=tuple(table.tolist()), grid=Grid(entries, values.shape[1], bool(has_signs))
    )


def spread(packed: Array, bits: int, run: int) -> Array:
    """Unpack values of `bits` bits.

    Each run of bytes holds one run of values in its lowest bits, the next run above those, and so
    on.
    """
    word = np.dtype(f"<u{min(run, 8)}")
    runs = np.ascontiguousarray(packed).view(word).reshape(len(packed), -1, 1, run // word.itemsize)
    shifts = np.arange(0, 8, bits, dtype=word)[:, None]
    mask = np.full(word.itemsize, 2**bits - 1, np.uint8).view(word)
    return np.asarray(runs >> shifts & mask).view(np.uint8).reshape(len(packed), -1)


def _fields(words: Array, bits: int, count: int) -> Array:
    """The lowest `count` fields of `bits` bits in each word."""
    shifts = np.arange(count, dtype=words.dtype) * bits
    return np.asarray(words[..., None] >> shifts & 2**bits - 1).reshape(len(words), -1)


def _small(block: Any) -> dict[str, Array]:
    """Unpack a Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL block."""
    found = {"codes": spread(block["low"], 4, 16), "scales": block["scale"]}
    if "high" in block.dtype.names:
        found["codes"] |= np.unpackbits(block["high"], axis=1, bitorder="little") * np.uint8(16)
    if "least" in block.dtype.names:
        found["offsets"] = -block["least"]
    return found


def _with_steps(block: Any) -> dict[str, Array]:
    """Unpack a Q4_K or Q5_K block.

    It has eight 6-bit sub-scales, and the last four keep their top bits in the first four's bytes.
    """
    codes = spread(block["low"], 4, 32)
    if "high" in block.dtype.names:
        codes |= spread(block["high"], 1, 32) * np.uint8(16)
    found = {"codes": codes, "scales": block["scale"], "offsets": block["offset"]}
    for nth, name in enumerate(("scale_steps", "offset_steps")):
        first, low = block["steps"][:, 4 * nth : 4 * nth + 4], block["steps"][:, 8:] >> 4 * nth & 15
        found[name] = np.hstack([first & 63, first >> 6 << 4 | low]).view(np.int8)
    return found


def _q6_k(block: Any) -> dict[str, Array]:
    codes = spread(block["low"], 4, 64) | spread(block["high"], 2, 32) * np.uint8(16)
    return {"codes": codes, "scales": block["scale"], "scale_steps": block["steps"].view(np.int8)}


def _q8_0(block: Any) -> dict[str, Array]:
    return {"codes": block["codes"], "scales": block["scale"]}


def _mxfp4(block: Any) -> dict[str, Array]:
    return {"codes": spread(block["low"], 4, 16), "scales": mxfp4_scales(block["power"])}


def _q2_k(block: Any) -> dict[str, Array]:
    steps = {"scale_steps": block["steps"] & 15, "offset_steps": block["steps"] >> 4}
    found = {
        "codes": spread(block["low"], 2, 32),
        "scales": block["scale"],
        "offsets": block["offset"],
    }
    return found | {name: values.view(np.int8) for name, values in steps.items()}


def _q3_k(block: Any) -> dict[str, Array]:
    codes = spread(block["low"], 2, 32) | spread(block["high"], 1, 32) * np.uint8(4)
    steps = spread(block["steps"], 4, 8) | spread(block["high_steps"], 2, 4) << 4
    return {"codes": codes, "scales": block["scale"], "scale_steps": steps.view(np.int8) - 32}


def _iq4_xs(block: Any) -> dict[str, Array]:
    steps = spread(block["steps"], 4, 1) | spread(block["high_steps"], 2, 1) << 4
    codes = spread(block["low"], 4, 16)
    return {"codes": codes, "scales": block["scale"], "scale_steps": steps.view(np.int8) - 32}


def _gridded(
    indices: Array, scale: Array, over: int, steps: Array, **signs: Array
) -> dict[str, Array]:
    """A grid type's arrays. A stored step of s stands for 2 * s + 1."""
    factors: dict[str, Any] = {
        "scales": scale.astype(np.float32) / over,
        "scale_steps": 2 * steps.astype(np.int8) + 1,
    }
    return {"codes": indices.astype(np.uint16), **factors, **signs}


def _indices(low: Array, high: Array) -> Array:
    return np.asarray(low | high.astype(np.uint16) << 8)


def _iq2_xxs(block: Any) -> dict[str, Array]:
    low = np.ascontiguousarray(block["words"][:, ::2]).view(np.uint8)
    words = block["words"][:, 1::2]
    return _gridded(low, block["scale"], 8, words >> 28, signs=EVEN_SIGNS[_fields(words, 7, 4)])


def _iq2_xs(block: Any) -> dict[str, Array]:
    words, steps = block["words"], spread(block["steps"], 4, 1)
    return _gridded(words & 511, block["scale"], 8, steps, signs=EVEN_SIGNS[words >> 9])


def _iq2_s(block: Any) -> dict[str, Array]:
    indices = _indices(block["low"], spread(block["high"], 2, 1))
    steps = spread(block["steps"], 4, 1)
    return _gridded(indices, block["scale"], 8, steps, signs=block["signs"])


def _iq3_xxs(block: Any) -> dict[str, Array]:
    signs = EVEN_SIGNS[_fields(block["words"], 7, 4)]
    return _gridded(block["low"], block["scale"], 4, block["words"] >> 28, signs=signs)


def _iq3_s(block: Any) -> dict[str, Array]:
    indices = _indices(block["low"], spread(block["high"], 1, 1))
    steps = spread(block["steps"], 4, 1)
    return _gridded(indices, block["scale"], 1, steps, signs=block["signs"])


def _iq1_s(block: Any) -> dict[str, Array]:
    words = block["words"]
    high = _fields(words, 3, 4) | (words >> 15 << 3).repeat(4, 1)
    return _gridded(_indices(block["low"], high), block["scale"], 8, words >> 12 & 7)


def _iq1_m(block: Any) -> dict[str, Array]:
    """The top four bits of the four words that hold the steps make up the scale."""
    words, indices = block["words"], _indices(block["low"], spread(block["high"], 4, 1))
    scale = np.bitwise_or.reduce(words >> 12 << np.array([0, 4, 8, 12], np.uint16), 1).view("<f2")
    return _gridded(indices, scale, 8, _fields(words, 3, 4))


BY_16, Q2_K = replace(GRIDDED, group=16), replace(WITH_STEPS, bits=2, group=16)
COMPACT = {
    "Q8_0": Type(BlockFormat(bits=8), "scale codes:32u1", _q8_0),
    "Q4_0": Type(BlockFormat(bits=4, zero=8), "scale low:16u1", _small),
    "Q4_1": Type(BlockFormat(bits=4, offsets=True), "scale least low:16u1", _small),
    "Q5_0": Type(BlockFormat(bits=5, zero=16), "scale high:4u1 low:16u1", _small),
    "Q5_1": Type(BlockFormat(bits=5, offsets=True), "scale least high:4u1 low:16u1", _small),
    "Q4_K": Type(WITH_STEPS, "scale offset steps:12u1 low:128u1", _with_steps),
    "Q5_K": Type(
        replace(WITH_STEPS, bits=5), "scale offset steps:12u1 high:32u1 low:128u1", _with_steps
    ),
    "Q6_K": Type(
        BlockFormat(bits=6, zero=32, span=256, group=16, scale_steps=True),
        "low:128u1 high:64u1 steps:16u1 scale",
        _q6_k,
    ),
    "MXFP4": Type(MXFP4, "power:1u1 low:16u1", _mxfp4),
    "Q2_K": Type(
        replace(Q2_K, steps=range(16), offset_group=16), "steps:16u1 low:64u1 scale offset", _q2_k
    ),
    "Q3_K": Type(
        replace(LOW_BIT, bits=3, zero=4, group=16, steps=range(-32, 32)),
        "high:32u1 low:64u1 steps:8u1 high_steps:4u1 scale",
        _q3_k,
    ),
    "IQ4_NL": Type(BlockFormat(bits=4, table=NONLINEAR), "scale low:16u1", _small),
    "IQ4_XS": Type(
        replace(LOW_BIT, table=NONLINEAR, steps=range(-32, 32)),
        "scale high_steps:2u1 steps:4u1 low:128u1",
        _iq4_xs,
    ),
    "IQ3_S": Type(GRIDDED, "scale low:64u1 high:8u1 signs:32u1 steps:4u1", _iq3_s, "IQ3_S"),
    "IQ3_XXS": Type(GRIDDED, "scale low:64u1 words:8u4", _iq3_xxs, "IQ3_XXS"),
    "IQ2_S": Type(BY_16, "scale low:32u1 signs:32u1 high:8u1 steps:8u1", _iq2_s, "IQ2_S"),
    "IQ2_XS": Type(BY_16, "scale words:32u2 steps:8u1", _iq2_xs, "IQ2_XS"),
    "IQ2_XXS": Type(GRIDDED, "scale words:16u4", _iq2_xxs, "IQ2_XXS"),
    "IQ1_M": Type(BY_16, "low:32u1 high:16u1 words:4u2", _iq1_m, "IQ1_S"),
    "IQ1_S": Type(GRIDDED, "scale low:32u1 words:8u2", _iq1_s, "IQ1_S"),
}
