"""How weights lie on the device, and the one function that reads them.

Each array has a row for each output. Quantised rows are padded with zeros to whole steps along K.
A code's low four bits lie two to a byte, and any others as many as fit, lowest first.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....util.integers import ceil_div
from ...blocks import BlockFormat

STEP = 128  # the most inputs that are read at once


class Stored(NamedTuple):
    data: Any  # floats, or codes
    high_codes: Any = None
    scales: Any = None  # int16 for bfloat16 scales, which the interpreter gets wrong
    scale_steps: Any = None
    offsets: Any = None
    offset_steps: Any = None


def depth_of(inputs: int, form: BlockFormat | None) -> int:
    """How many inputs a stored row has, padding included."""
    unit = max(STEP, form.span) if form else 1
    return ceil_div(inputs, unit) * unit


@triton.jit
def read_weights(
    stored: Stored,
    row: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Read weights as [row, K] from `start` on.

    `row` is a column vector. Quantised weights come exactly, in float32.
    """
    k = tl.arange(0, K)[None, :]
    if FORMAT is None:
        if DEPTH % K != 0:
            real &= k < DEPTH - start
        weights = tl.load(stored.data + row * DEPTH + start + k, real, 0.0)
    else:
        scales = _widen(_spread(stored.scales, row, real, start, DEPTH, K, FORMAT.span))
        if FORMAT.scale_steps:
            scales *= _spread(stored.scale_steps, row, real, start, DEPTH, K, FORMAT.group)
        weights = scales * _levels(_codes(stored, row, real, start, DEPTH, K, FORMAT.bits), FORMAT)
        if FORMAT.offsets:
            offsets = _widen(_spread(stored.offsets, row, real, start, DEPTH, K, FORMAT.span))
            if FORMAT.offset_steps:
                offsets *= _spread(stored.offset_steps, row, real, start, DEPTH, K, 32)
            weights -= offsets
    return weights


@triton.jit
def _spread(
    array: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    K: tl.constexpr,
    SHARERS: tl.constexpr,
) -> tl.tensor:
    """Read an array that has one entry for every SHARERS inputs, repeated to one entry for each
    input.
    """
    ROWS: tl.constexpr = row.shape[0]
    COUNT: tl.constexpr = (K + SHARERS - 1) // SHARERS
    offsets = row * (DEPTH // SHARERS) + start // SHARERS + tl.arange(0, COUNT)[None, :]
    entries = tl.load(array + offsets, real, 0)[:, :, None]
    return tl.reshape(tl.broadcast_to(entries, (ROWS, COUNT, K // COUNT)), (ROWS, K))


@triton.jit
def _codes(
    stored: Stored,
    row: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    k = tl.arange(0, K)[None, :]
    if BITS == 8:
        codes = tl.load(stored.data + row * DEPTH + start + k, real, 0).to(tl.int32)
    else:
        pairs = _spread(stored.data, row, real, start, DEPTH, K, 2).to(tl.int32)
        codes = (pairs >> (k % 2 * 4)) & 15
        if BITS > 4:
            HIGH: tl.constexpr = BITS - 4
            highs = _spread(stored.high_codes, row, real, start, DEPTH, K, 8 // HIGH).to(tl.int32)
            codes |= ((highs >> (k * HIGH % 8)) & ((1 << HIGH) - 1)) << 4
    return codes


@triton.jit
def _levels(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The levels of codes.

    A small float's bits read as a float16 that is too small by a power of two.
    """
    if FORMAT.table == "float8":
        levels = _as_float16((codes & 0x80) << 8 | (codes & 0x7F) << 7) * 2.0**8
    elif FORMAT.table == "float4":
        levels = _as_float16((codes & 8) << 12 | (codes & 7) << 9) * 2.0**15
    elif FORMAT.bits == 8:
        levels = ((codes ^ 128) - 128).to(tl.float32)
    else:
        levels = (codes - FORMAT.zero).to(tl.float32)
    return levels


@triton.jit
def _as_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _widen(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.int16:
        scales = (scales.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)
