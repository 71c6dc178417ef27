"""Rotary position tables."""

import math
from collections.abc import Callable

import numpy as np

from ..backends.ops import Array
from ..checkpoints.settings import Settings
from ..util import exact

# The settings that each kind reads.
COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
SCALED = {"factor", "original_max_position_embeddings"}
YARN = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
KINDS = {
    "default": SCALED,
    "dynamic": SCALED,
    "linear": SCALED,
    "llama3": SCALED | {"low_freq_factor", "high_freq_factor"},
    "yarn": SCALED | YARN | {"finetuned"},
}


class Rope:
    """Frequencies and angles are rounded to float32, as they were when the models were trained."""

    def __init__(self, dim: int, base: float) -> None:
        self.dim, self.base = dim, base
        powers = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
        self.frequencies: Array = 1 / exact.exp(powers * exact.log(base)).astype(np.float32)
        self.magnitude = 1.0
        self._table: Array = np.empty((0, dim), np.float32)

    def at(self, positions: Array) -> Array:
        """Cosines, then sines. The table grows as it is needed."""
        longest = int(positions.max()) + 1
        if longest > len(self._table):
            stop = longest + max(len(self._table) // 4, 256)
            steps = np.arange(len(self._table), stop, dtype=np.float32)[:, None]
            rows = np.hstack(exact.cos_sin(steps * self.frequencies.astype(np.float32)))
            self._table = np.vstack([self._table, (rows * self.magnitude).astype(np.float32)])
        return self._table.take(positions, axis=0)

    def slow_down(self, factor: float, share: Array | float) -> None:
        """Blend each frequency, by its share, with itself divided by `factor`."""
        self.frequencies = self.frequencies * (1 - share + share / factor)


def read_rope(config: Settings, dim: int, warn: Callable[[str], None]) -> tuple[Rope, int]:
    """The rotations, and the context length that they allow.

    Takes both layouts: `rope_theta` with `rope_scaling`, and `rope_parameters`.
    """
    newer = config.section("rope_parameters")
    scaling = config.section("rope_scaling") if config.get("rope_scaling") else newer
    kind_key = "rope_type" if scaling.get("rope_type") else "type"
    kind = str(scaling.get(kind_key, "default"))
    if kind not in KINDS:
        scaling.refuse(kind_key, f"; these are: {', '.join(KINDS)}")
    for name in sorted(scaling.values.keys() - COMMON - KINDS[kind]):
        if isinstance(scaling.get(name), list | dict):  # angles by dimension, or by layer
            scaling.forbid(name)
        elif scaling.get(name):
            warn(f"the RoPE setting {name} in config.json is ignored, as in transformers")
    for section in (config, scaling):
        section.require(partial_rotary_factor=1.0)
    base = scaling.number("rope_theta", newer.get("rope_theta", config.get("rope_theta", 10000.0)))
    rope, max_len = Rope(dim, base), config.size("max_position_embeddings", 2048)
    if kind in ("default", "dynamic"):  # dynamic scaling begins only past max_len
        return rope, max_len

    trained = scaling.size("original_max_position_embeddings", max_len)
    trained = config.size("original_max_position_embeddings", trained)
    factor = scaling.number("factor", max_len / trained if kind == "yarn" else None)
    if kind == "linear":
        rope.slow_down(factor, 1.0)
    elif kind == "llama3":
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        turns = rope.frequencies.astype(np.float64) * trained / (2 * math.pi)
        rope.slow_down(factor, np.clip((high - turns) / (high - low or 1e-9), 0, 1))
    else:
        _yarn(rope, scaling, factor, trained)
    if kind != "llama3":
        max_len = max(max_len, int(trained * factor))
    return rope, max_len


def _yarn(rope: Rope, scaling: Settings, factor: float, trained: int) -> None:
    def pair_with(turns: float) -> float:
        """The index of the frequency that turns so often within the trained length."""
        return float(
            rope.dim / 2 * exact.log(trained / (2 * math.pi * turns)) / exact.log(rope.base)
        )

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * float(exact.log(max(factor, 1)))

    start, stop = (
        pair_with(scaling.number("beta_fast", 32)),
        pair_with(scaling.number("beta_slow", 1)),
    )
    if scaling.flag("truncate", True):
        start, stop = math.floor(start), math.ceil(stop)
    start, stop = max(start, 0), min(stop, rope.dim - 1)
    ramp = (np.arange(rope.dim // 2) - start) / (stop - start or 1e-3)
    rope.slow_down(factor, np.clip(ramp, 0, 1))
    default = growth(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        default = growth(scaling.number("mscale")) / growth(scaling.number("mscale_all_dim"))
    rope.magnitude = scaling.number("attention_factor", default)
