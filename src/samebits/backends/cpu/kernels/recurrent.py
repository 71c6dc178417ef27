"""Convolution and recurrence, token by token.

A state holds the same float32 values in a slot as between two rows of a span, so it makes no
difference where spans end. Tasks divide columns, and each goes through all the rows.

A recurrence's state is [head, tile, key_dim, TILE]: a tile is the value columns that go through a
span together, and it fits the first-level cache.
"""

import numpy as np

from ...batch import NO_STATE
from ...specs import (
    STATE_COLUMNS,
    UNIT_LENGTH_EPS,
    Array,
    Convolution,
    Recurrence,
    padded_for_state,
)
from ..runtime.jit import helper
from ..runtime.simd import (
    Ptr,
    Vec,
    exp,
    first,
    fma,
    load,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
)
from ..runtime.threads import share
from .pointwise import softplus, times_sigmoid
from .rowwise import inverse_rms

TILE = STATE_COLUMNS  # two vectors
# The entries of a recurrence's `layout`, and of a convolution's.
HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, DELTA_RULE, BY_DIMENSION = range(6)
WIDTH, TAPS, DILATION, SILU, RUNS = range(5)
# Any faster decay forgets as surely, but would make subnormal numbers, which are slow.
LEAST_LOG_DECAY = -40.0
AHEAD = 512  # floats by which a stored state is fetched before it is read


def layout_of(layer: Recurrence) -> Array:
    sizes = [layer.heads, layer.key_heads, layer.key_dim, layer.value_dim, layer.delta_rule]
    return np.array([*sizes, layer.rates is None], np.int64)


def convolution_layout(layer: Convolution, runs: int) -> Array:
    """The sizes that the kernel reads.

    `runs` is how many runs of columns have their own taps in each row.
    """
    return np.array([layer.width, layer.taps, layer.dilation, layer.silu, runs], np.int64)


def count_tiles(layer: Recurrence) -> int:
    return layer.heads * padded_for_state(layer.value_dim) // TILE


def factors_width(layer: Recurrence) -> int:
    """The floats in a row of factors: each key head's query and key, then the heads' decays, and
    then their gains. If dimensions decay on their own, each head's decays and decayed key follow.
    """
    by_dimension = 2 * layer.heads * layer.key_dim if layer.rates is None else 0
    return 2 * (layer.key_heads * layer.key_dim + layer.heads) + by_dimension


def scratch_bytes(layer: Recurrence) -> int:
    return 4 * (layer.key_dim + 1) * TILE


def convolve(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    span_starts: Ptr,
    slots_in: Ptr,
    slots_out: Ptr,
    bases: Ptr,
    states: Ptr,
    slot_size: int,
    layout: Ptr,
    weight: Ptr,
    bias: Ptr,
    zeros: Ptr,
    own_taps: Ptr,
    taps_stride: int,
    x: Ptr,
    x_stride: int,
    out: Ptr,
    stride: int,
) -> None:
    width, taps, dilation, runs = layout[WIDTH], layout[TAPS], layout[DILATION], layout[RUNS]
    padded, reach, span = (width + TILE - 1) // TILE * TILE, (taps - 1) * dilation, 0
    first_vector, last_vector = share(task, tasks, (width + 15) // 16)
    start, stop = 16 * first_vector, 16 * last_vector
    for row in range(rows):
        if span_starts[span + 1] == row:
            span += 1
        sums, layer_states = out + row * stride, states + bases[row]
        for place in range(reach + 1):
            earlier, tap = row - reach + place, place // dilation
            if earlier >= span_starts[span]:
                source = x + earlier * x_stride
            elif slots_in[row] == NO_STATE:
                source = zeros
            else:
                kept = earlier - span_starts[span] + reach
                source = layer_states + (slots_in[row] * slot_size + kept * padded)
            if place % dilation == 0:
                so_far, tap_weights = sums if tap else bias, weight + tap * width
                for i in range(start, stop, 16):
                    store(sums + i, fma(load(source + i), load(tap_weights + i), load(so_far + i)))
                for run in range(runs):
                    factor, length = own_taps[row * taps_stride + tap * runs + run], width // runs
                    for i in range(max(start, run * length), min(stop, (run + 1) * length)):
                        sums[i] += factor * source[i]
            if place and slots_out[row] != NO_STATE:
                target = layer_states + (slots_out[row] * slot_size + (place - 1) * padded)
                for i in range(start, stop, 16):
                    store(target + i, load(source + i))
        if layout[SILU]:
            for i in range(start, stop, 16):
                store(sums + i, times_sigmoid(load(sums + i), load(sums + i)))


def prepare_scan(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    layout: Ptr,
    rates: Ptr,
    step_bias: Ptr,
    step_limits: Ptr,
    q: Ptr,
    q_stride: int,
    k: Ptr,
    k_stride: int,
    steps: Ptr,
    steps_stride: int,
    beta: Ptr,
    beta_stride: int,
    factors: Ptr,
    stride: int,
) -> None:
    """Compute the factors that all of a head's tiles need.

    They are written in order, since each part's last vector spills into the next.
    """
    heads, key_heads, dim = layout[HEADS], layout[KEY_HEADS], layout[KEY_DIM]
    size = np.float32(dim)
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        for part in range(2 * key_heads):
            head, is_key = part // 2, part % 2
            source = (k + row * k_stride if is_key else q + row * q_stride) + head * dim
            scale = np.float32(1)
            if layout[DELTA_RULE]:
                scale = inverse_rms(source, dim, np.float32(UNIT_LENGTH_EPS) / size)
                scale /= np.sqrt(size) if is_key else size
            for i in range(0, dim, 16):
                store(factors + (row * stride + part * dim + i), load(source + i) * splat(scale))

        decays = factors + (row * stride + 2 * key_heads * dim)
        for is_gain in range(2):
            for i in range(0, heads, 16):
                factor = splat(1.0)
                if is_gain and layout[DELTA_RULE]:
                    factor = times_sigmoid(factor, load(beta + (row * beta_stride + i)))
                elif not layout[BY_DIMENSION]:
                    step = softplus(load(steps + (row * steps_stride + i)) + load(step_bias + i))
                    factor = minimum(splat(step_limits[1]), maximum(splat(step_limits[0]), step))
                    if not is_gain:
                        factor = exp(maximum(splat(LEAST_LOG_DECAY), factor * load(rates + i)))
                store(decays + (is_gain * heads + i), factor)

        for part in range(2 * heads if layout[BY_DIMENSION] else 0):
            logarithms = steps + (row * steps_stride + part // 2 * dim)
            for i in range(0, dim, 16):
                factor = exp(maximum(splat(LEAST_LOG_DECAY), load(logarithms + i)))
                if part % 2:
                    factor = factor * load(factors + (row * stride + part * dim + i))
                store(decays + (2 * heads + part * dim + i), factor)


def scan(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    span_starts: Ptr,
    slots_in: Ptr,
    slots_out: Ptr,
    bases: Ptr,
    all_states: Ptr,
    slot_size: int,
    layout: Ptr,
    skips: Ptr,
    factors: Ptr,
    factors_stride: int,
    v: Ptr,
    v_stride: int,
    out: Ptr,
    stride: int,
) -> None:
    heads, key_heads = layout[HEADS], layout[KEY_HEADS]
    key_dim, value_dim = layout[KEY_DIM], layout[VALUE_DIM]
    tiles, size = (value_dim + TILE - 1) // TILE, key_dim * TILE
    start, stop = share(task, tasks, heads * tiles)
    results, span = scratch + size, 0
    while span_starts[span] < rows:
        top, bottom = span_starts[span], span_starts[span + 1]
        states, span = all_states + bases[top], span + 1
        for tile in range(start, stop):
            head, column = tile // tiles, tile % tiles * TILE
            count, column = min(value_dim - column, TILE), head * value_dim + column
            queries = factors + head // (heads // key_heads) * 2 * key_dim
            decays = factors + (2 * key_heads * key_dim + head)
            # What multiplies the state: each dimension's decay, and the key that recalls from it.
            fading, recalling = decays, queries + key_dim
            if layout[BY_DIMENSION]:
                fading = factors + 2 * (key_heads * key_dim + heads + head * key_dim)
                recalling = fading + key_dim

            state = states + (slots_in[top] * slot_size + tile * size)
            if slots_in[top] == NO_STATE:
                state = scratch
                for i in range(0, size, 16):
                    store(state + i, splat(0.0))
            recalled = _recall(state, recalling + top * factors_stride, key_dim)
            for row in range(top, bottom):
                current, following = row * factors_stride, min(row + 1, bottom - 1) * factors_stride
                values = v + (row * v_stride + column)
                _fetch(queries + following, 2 * key_dim)
                _fetch(values + v_stride, TILE)
                prefetch(decays + following)
                low = first(load(values), count, 0.0)
                high = first(load(values + 16), count - 16, 0.0)
                decay, gain = splat(decays[current]), splat(decays[current + heads])
                update = (low * gain, high * gain)
                if layout[DELTA_RULE]:
                    update = (
                        (low - recalled[0] * decay) * gain,
                        (high - recalled[1] * decay) * gain,
                    )
                target = scratch
                if slots_out[row] != NO_STATE:
                    target = states + (slots_out[row] * slot_size + tile * size)
                vectors = (queries + current, recalling + following, fading + current)
                sizes = (key_dim, layout[BY_DIMENSION])
                read, recalled = _advance(state, target, vectors, sizes, update)
                state = target

                store(results, fma(low, splat(skips[head]), read[0]))
                store(results + 16, fma(high, splat(skips[head]), read[1]))
                for i in range(count):  # the next columns are another task's
                    out[row * stride + column + i] = results[i]


@helper
def _fetch(x: Ptr, count: int) -> None:
    for i in range(0, count, 16):
        prefetch(x + i)


@helper
def _recall(state: Ptr, key: Ptr, key_dim: int) -> tuple[Vec, Vec]:
    """A tile of the state times a key, by the same chain that `_advance` uses for the next row."""
    low = high = splat(0.0)
    for i in range(key_dim):
        _fetch(state + (i * TILE + AHEAD), TILE)
        low = fma(load(state + i * TILE), splat(key[i]), low)
        high = fma(load(state + (i * TILE + 16)), splat(key[i]), high)
    return low, high


@helper
def _advance(
    state: Ptr,
    target: Ptr,
    vectors: tuple[Ptr, Ptr, Ptr],
    sizes: tuple[int, int],
    update: tuple[Vec, Vec],
) -> tuple[tuple[Vec, Vec], tuple[Vec, Vec]]:
    """Write a tile of the next state. Returns it times the query, and times the next row's key."""
    (query, next_key, decays), (key_dim, decay_step) = vectors, sizes
    key = query + key_dim
    read_low = read_high = recalled_low = recalled_high = splat(0.0)
    for i in range(key_dim):
        decay = splat(decays[i * decay_step])
        low = fma(splat(key[i]), update[0], load(state + i * TILE) * decay)
        high = fma(splat(key[i]), update[1], load(state + (i * TILE + 16)) * decay)
        read_low = fma(low, splat(query[i]), read_low)
        read_high = fma(high, splat(query[i]), read_high)
        recalled_low = fma(low, splat(next_key[i]), recalled_low)
        recalled_high = fma(high, splat(next_key[i]), recalled_high)
        store(target + i * TILE, low)
        store(target + (i * TILE + 16), high)
    return (read_low, read_high), (recalled_low, recalled_high)
