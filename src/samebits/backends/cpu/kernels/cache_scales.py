"""The scales of an int8 cache. Each key and value has one, taken from its own numbers alone.

A scale's four bytes follow the numbers as if they were four more, so whatever moves a key or a
value moves its scale. A score is a chain over the integers times the key's scale, and a value's
scale multiplies its softmax weight.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...base import SCALE_BYTES
from ..runtime import codegen as g
from ..runtime.codegen import LANES, VEC, Builder, Value
from ..runtime.jit import helper
from ..runtime.simd import (
    Ptr,
    first,
    is_int8,
    lane_max,
    lane_sum,
    load,
    maximum,
    plain,
    splat,
    store,
)
from .chain import at

LIMIT = 127


@helper
def width_of(cache: Ptr, dim: int) -> int:
    """The elements of one key or value."""
    return dim + SCALE_BYTES if is_int8(cache) else dim


@helper
def narrow(x: Ptr, dim: int, out: Ptr) -> None:
    """Write a key or a value in the cache's type."""
    if not is_int8(out):
        for i in range(0, dim, 16):
            store(out + i, load(x + i))
        return
    sizes, zeros = splat(0.0), splat(0.0)
    for i in range(0, dim, 16):
        values = first(load(x + i), dim - i, 0.0)
        sizes = maximum(maximum(values, splat(0.0) - values), sizes)
        zeros = zeros + values * splat(0.0)  # NaN, if any number is not finite
    top = lane_max(sizes)
    factor = np.float32(LIMIT) / top if top > np.float32(2.0**-100) else np.float32(0)
    for i in range(0, dim, 16):
        store(out + i, load(x + i) * splat(factor))
    _write_scale(out + dim, top / np.float32(LIMIT) + lane_sum(zeros))


@helper
def scale_scores(
    scores: Ptr, pitch: int, count: int, panels: Ptr, columns: int, step: int, dim: int
) -> None:
    """Multiply some queries' scores by their keys' scales."""
    for panel in range((columns + 15) // 16):
        scales = _key_scales(panels[panel] + dim * step, step)
        for query in range(count):
            place = scores + (query * pitch + 16 * panel)
            store(place, load(place) * scales)


@helper
def scale_weights(weights: Ptr, pitch: int, count: int, values: Ptr, length: int, dim: int) -> None:
    """Multiply some queries' weights by the scales of a run of values."""
    width = dim + SCALE_BYTES
    for i in range(0, length, 16):
        scales = _value_scales(values + (i * width + dim), width, length - i)
        for query in range(count):
            place = weights + (query * pitch + i)
            store(place, load(place) * scales)


@intrinsic
def _write_scale(typing: Any, place: Any, scale: Any) -> Any:
    return types.void(place, types.float32), plain(g.write)


@intrinsic
def _key_scales(typing: Any, lines: Any, step: Any) -> Any:
    """Sixteen keys' scales, from four lines of their bytes."""

    def emit(b: Builder, lines: Value, step: Value) -> Value:
        bits = g.words(0)
        for nth in range(SCALE_BYTES):
            line = b.zext(g.read(b, at(b, lines, nth, step), ir.VectorType(g.I8, LANES)), g.WORDS)
            bits = b.or_(bits, b.shl(line, g.words(8 * nth)))
        return b.bitcast(bits, g.FLOATS)

    return VEC(lines, types.int64), plain(emit)


@intrinsic
def _value_scales(typing: Any, start: Any, width: Any, count: Any) -> Any:
    """The scales of up to sixteen values. Lanes past `count` have 1."""

    def emit(b: Builder, start: Value, width: Value, count: Value) -> Value:
        distances = b.mul(g.lanes(0, LANES), g.splat(b, width))
        is_real = b.icmp_signed("<", g.lanes(0, LANES), g.splat(b, count))
        ones = b.bitcast(g.floats(1.0), g.WORDS)
        bytes_ = b.bitcast(start, g.I8.as_pointer())
        return b.bitcast(g.gather(b, bytes_, distances, is_real, ones), g.FLOATS)

    return VEC(start, types.int32, types.int32), plain(emit)
