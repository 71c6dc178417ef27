"""Matrix products, with the bias, activation and residual applied to the float32 sums.

An output is one chain along K, in steps that the type alone fixes. K is never split. Tiles divide
the outputs, and none has under 64 rows: Triton would give a shorter one another family of
tensor-core instructions, which nothing obliges to round alike.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....util.integers import ceil_div
from ...specs import CappedSwiglu, ClampedSwiglu
from ..matrix import CudaMatrix
from ..runtime.device import Device
from ..runtime.jit import kernel, power_of_two, put
from .functions import clamp, gelu, gelu_tanh, sigmoid, silu, softcap
from .stored import STEP, Stored, read_weights


class Picks(NamedTuple):
    """The rows that each expert takes. A pick's number is its row times top_k, plus its rank."""

    numbers: torch.Tensor  # [expert, row], of which each expert has the first `counts`
    counts: torch.Tensor
    top_k: int


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int  # steps along K that are in shared memory at once


# Largest first. The narrow ones spread a few rows' weights over the whole chip.
TILES = [
    MatmulTile(128, 128, 8, 3),
    MatmulTile(64, 64, 4, 3),
    MatmulTile(64, 32, 4, 4),
    MatmulTile(64, 16, 4, 6),
]
FLOAT32_TILE = MatmulTile(64, 64, 4, 2)
# Quantised weights are widened in registers, which leaves no room for the widest tiles.
QUANTIZED_TILES = TILES[1:]
FLOAT32_STEP = 32


def choose_tile(
    device: Device, rows: int, outputs: int, dtype: torch.dtype, is_quantized: bool
) -> MatmulTile:
    """The largest tile that fits in shared memory and leaves few processors idle."""
    if device.interpreted:  # the interpreter's time grows with the program count
        return MatmulTile(64, min(power_of_two(outputs, 16), 512), 4, 1)
    if dtype == torch.float32:
        return FLOAT32_TILE
    for tile in QUANTIZED_TILES if is_quantized else TILES:
        room = device.shared_bytes // ((tile.rows + tile.columns) * STEP * dtype.itemsize)
        programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.columns)
        if room >= 2 and tile.rows < 2 * max(rows, 64) and programs >= 0.9 * device.processors:
            break
    return tile._replace(stages=min(tile.stages, room))


def linear(
    device: Device,
    x: torch.Tensor,
    weight: CudaMatrix,
    *,
    adapted: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    picks: Picks | None = None,
) -> torch.Tensor:
    """Launch a matrix product, and add `adapted` to its sums.

    With `picks`, the result has a row for each pick, and `x` has one for each pick or for each
    original row. A matrix by heads takes and gives a row for each head of each row.
    """
    spec = weight.spec
    heads = spec.experts if spec.by_heads else 1
    rows = picks.numbers.shape[1] if picks else len(x) // heads
    count = rows * (picks.top_k if picks else heads)
    out = device.empty(count, spec.width, dtype=torch.float32 if spec.float32_out else x.dtype)
    rows_each, outputs = ceil_div(count, spec.experts), spec.outputs * min(spec.experts, count)
    tile = choose_tile(device, rows_each, outputs, x.dtype, spec.format is not None)
    activation, constants = _activation_of(spec.activation)
    device.launch(
        multiply,
        (ceil_div(rows, tile.rows), ceil_div(spec.outputs, tile.columns), spec.experts),
        *(x, weight.stored, adapted, weight.bias, residual, out),
        *(picks[:2] if picks else (None, None)),
        *(rows, count // len(x)),
        OUTPUTS=spec.outputs,
        INPUTS=spec.inputs,
        DEPTH=weight.depth,
        FORMAT=spec.format,
        HEADS=heads,
        ACTIVATION=activation,
        ALPHA=constants[0],
        LIMIT=constants[1],
        OFFSET=constants[2],
        GATED=spec.gated,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        K_STEP=FLOAT32_STEP if x.dtype == torch.float32 else STEP,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def _activation_of(activation: object) -> tuple[object, list[float]]:
    """An activation's name, and its three constants. Capping has its two caps first."""
    if isinstance(activation, ClampedSwiglu):
        return "clamped", [*map(float, activation)]
    if isinstance(activation, CappedSwiglu):
        return "capped", [*map(float, activation), 0.0]
    return activation, [0.0] * 3


@triton.jit
def activate(
    x: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "silu":
        x = silu(x)
    elif ACTIVATION == "gelu":
        x = gelu(x)
    elif ACTIVATION == "gelu_tanh":
        x = gelu_tanh(x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "capped":
        x = softcap(x, ALPHA) * sigmoid(x)
    elif ACTIVATION == "clamped":
        x = tl.where(x > LIMIT, LIMIT, x)
        x *= sigmoid(ALPHA * x)
    return x


@kernel
def multiply(
    x: tl.tensor,
    weight: Stored,
    adapted: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    sharers: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    HEADS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K_STEP: tl.constexpr,
) -> None:
    """Compute one tile of a product. `sharers` is how many picks share a row of `x`."""
    expert, count = tl.program_id(2).to(tl.int64), rows
    if picks is not None:
        count = tl.load(counts + expert)
    if tl.program_id(0) * ROWS >= count:
        return
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    real_row, source = row < count, row
    if picks is not None:
        row = tl.load(picks + expert * rows + row, real_row, 0).to(tl.int64)
        source = row // sharers
    if HEADS > 1:
        row = row * HEADS + expert
        source = row
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    stored_row, is_stored = (expert * OUTPUTS + output)[:, None], (output < OUTPUTS)[:, None]
    k = tl.arange(0, K_STEP)[None, :]
    left = x + source * INPUTS + k
    # Zeros that the compiler cannot see. In a loop of one turn it would otherwise make the next
    # addend the accumulator, and which that is depends on whether the batch has an adapter.
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32) + (rows < 0).to(tl.float32)
    for start in range(0, INPUTS, K_STEP):
        if INPUTS % K_STEP == 0:
            a = tl.load(left + start, real_row, 0.0)
        else:
            a = tl.load(left + start, real_row & (k < INPUTS - start), 0.0)
        b = read_weights(weight, stored_row, is_stored, start, DEPTH, K_STEP, FORMAT)
        sums = tl.dot(a, tl.trans(b.to(a.dtype)), sums, input_precision="ieee")

    column = output[None, :]
    at, real = row * OUTPUTS + column, real_row & (column < OUTPUTS)
    if adapted is not None:
        sums += tl.load(adapted + at, real, 0.0)
    if bias is not None:
        sums += tl.load(bias + expert * OUTPUTS + column, column < OUTPUTS, 0.0)
    if GATED:
        values, multipliers = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        if ACTIVATION == "clamped":
            multipliers = clamp(multipliers, -LIMIT, LIMIT) + OFFSET
        elif ACTIVATION == "capped":
            multipliers = softcap(multipliers, LIMIT)
        values = activate(values, ACTIVATION, ALPHA, LIMIT) * multipliers
        pair = (tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[None, :]
        at, real = row * (OUTPUTS // 2) + pair, real_row & (pair < OUTPUTS // 2)
    else:
        values = activate(sums, ACTIVATION, ALPHA, LIMIT)
    if residual is not None:
        values += tl.load(residual + at, real, 0.0).to(tl.float32)
    put(out + at, values, real)
