"""Rotary position tables."""

import copy
import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..backends.specs import Array
from ..checkpoints.config.settings import Settings
from ..util import checks, exact
from .kinds import FULL, SLIDING

log = logging.getLogger(__name__)

# The settings that each kind reads.
COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
SCALED = {"factor", "original_max_position_embeddings"}
YARN = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
KINDS = {
    "default": SCALED,
    "dynamic": SCALED,
    "linear": SCALED,
    "llama3": SCALED | {"low_freq_factor", "high_freq_factor"},
    "longrope": SCALED | {"attention_factor", "short_factor", "long_factor"},
    "proportional": SCALED,
    "yarn": SCALED | YARN | {"finetuned"},
}


class Rope:
    """Rotary position embeddings. Frequencies and angles are rounded to float32, as in training."""

    def __init__(self, dim: int, base: float) -> None:
        if dim % 2:
            raise ValueError(f"RoPE needs an even head_dim, but config.json gives {dim}")
        self.dim, self.base = dim, base
        powers = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
        self.frequencies: Array = 1 / exact.exp(powers * exact.log(base)).astype(np.float32)
        self.magnitude = 1.0
        self.axes: Array | None = None
        self.lag = 0
        self._table: Array = np.empty((0, dim), np.float32)

    def at(self, positions: Array) -> Array:
        """The cosines and then the sines at these positions. The table grows on demand."""
        longest = int(positions.max()) + 1
        if longest > len(self._table):
            stop = longest + max(len(self._table) // 4, 256)
            steps = np.arange(len(self._table), stop, dtype=np.float32)[:, None]
            rows = np.hstack(exact.cos_sin(steps * self.frequencies.astype(np.float32)))
            self._table = np.vstack([self._table, (rows * self.magnitude).astype(np.float32)])
        if positions.ndim == 1:
            return self._table.take(positions, axis=0)
        assert self.axes is not None
        by_column = np.ascontiguousarray(positions[np.tile(self.axes, 2)].T)
        return np.take_along_axis(self._table, by_column, axis=0)

    def fit_length(self, max_model_len: int) -> None:
        pass

    def lagging(self, lag: int) -> "Rope":
        """The same rotations, for the position that lies this far before each row's own."""
        other = copy.copy(self)
        other.lag = lag
        return other

    def slow_down(self, factor: float, share: Array | float) -> None:
        """Blend each frequency, by its share, with itself divided by `factor`."""
        self.frequencies = self.frequencies * (1 - share + share / factor)


class LongRope(Rope):
    """LongRoPE, which has short and long frequencies.

    As in vLLM, `max_model_len` chooses between them. transformers switches in mid-sequence, which
    would make bits depend on chunking.
    """

    def __init__(self, dim: int, base: float, scaling: Settings, trained: int) -> None:
        super().__init__(dim, base)
        self._trained = trained
        self._short, self._long = (
            self.frequencies / _factors(scaling, name, dim // 2)
            for name in ("short_factor", "long_factor")
        )

    def fit_length(self, max_model_len: int) -> None:
        self.frequencies = self._short
        if max_model_len > self._trained:
            self.frequencies = self._long
            log.warning(
                "LongRoPE uses its long factors for every sequence, since max_model_len is over "
                "%d; at that or less, it would use its short ones",
                self._trained,
            )


def axial_rope(dim: int, base: float) -> Rope:
    """A RoPE for image patches: half of the frequencies follow the row, and half the column."""
    rope = Rope(dim, base)
    rope.frequencies = np.tile(Rope(dim // 2, base).frequencies, 2)
    rope.axes = np.repeat([0, 1], dim // 4)
    return rope


def read_mrope(
    config: Settings, dim: int, warn: Callable[[str], None], usual: tuple[int, int, int]
) -> tuple[Rope, int]:
    """Read M-RoPE, whose frequencies take three position axes in turn. For text, all are equal.

    `usual` is how many frequencies each axis has by default.
    """
    sections = {
        name: config.section(name).without("mrope_section", "mrope_interleaved").values
        for name in ("rope_parameters", "rope_scaling")
    }
    rope, max_len = read_rope(config.with_values(**sections), dim, warn, may_be_partial=True)
    counts = [config.section(name).sizes("mrope_section") for name in sections]
    _, rows, columns = next((x for x in counts if len(x) == 3), usual)
    rope.axes = np.zeros(rope.dim // 2, np.intp)
    rope.axes[1 : 3 * rows : 3], rope.axes[2 : 3 * columns : 3] = 1, 2
    return rope, max_len


def yarn_growth(factor: float, weight: float) -> float:
    """How much YaRN lengthens a query or a key."""
    return 1 + 0.1 * weight * float(exact.log(max(factor, 1)))


def read_ropes(
    config: Settings, dims: dict[str, int], sliding_theta: float, warn: Callable[[str], None]
) -> tuple[dict[str, Rope], int]:
    """One RoPE for each kind of layer in `dims`, and the context length that they allow.

    In the older config layout, `rope_scaling` and `rope_theta` describe only full attention.
    """
    newer = config.section("rope_parameters")
    if not newer.values.keys() & {FULL, SLIDING}:
        newer = Settings({FULL: newer.values})
    full = config.with_values(rope_parameters=newer.section(FULL).values)
    sliding = config.with_values(
        rope_parameters=newer.section(SLIDING).values, rope_scaling=None, rope_theta=sliding_theta
    )
    read = {x: read_rope(full if x == FULL else sliding, dim, warn) for x, dim in dims.items()}
    return {x: rope for x, (rope, _) in read.items()}, min(length for _, length in read.values())


def read_rope(
    config: Settings, dim: int, warn: Callable[[str], None], *, may_be_partial: bool = False
) -> tuple[Rope, int]:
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
    share = scaling.number("partial_rotary_factor", config.get("partial_rotary_factor", 1.0))
    if share > 1 or not (may_be_partial or kind == "proportional"):
        for section in (config, scaling):
            section.require(partial_rotary_factor=1.0)
    elif kind != "proportional":
        dim = int(dim * share)
    base = scaling.number("rope_theta", newer.get("rope_theta", config.get("rope_theta", 10000.0)))
    rope, max_len = Rope(dim, base), config.size("max_position_embeddings", 2048)
    if kind in ("default", "dynamic"):  # dynamic scaling begins only past max_len
        return rope, max_len
    if kind == "proportional":  # the slowest of the whole head's frequencies are zero
        rope.frequencies[int(share * dim // 2) :] = 0
        rope.slow_down(scaling.number("factor", 1.0), 1.0)
        return rope, max_len

    trained = scaling.size("original_max_position_embeddings", max_len)
    trained = config.size("original_max_position_embeddings", trained)
    factor = scaling.number("factor", max_len / trained if kind in ("yarn", "longrope") else None)
    if kind == "longrope":
        rope = LongRope(dim, base, scaling, trained)
        growth = math.sqrt(1 + exact.log(factor) / exact.log(trained)) if factor > 1 else 1.0
        rope.magnitude = scaling.number("attention_factor", growth)
    elif kind == "linear":
        rope.slow_down(factor, 1.0)
    elif kind == "llama3":
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        turns = rope.frequencies.astype(np.float64) * trained / (2 * math.pi)
        rope.slow_down(factor, np.clip((high - turns) / (high - low or 1e-9), 0, 1))
    else:
        _yarn(rope, scaling, factor, trained)
    if kind in ("linear", "yarn"):
        max_len = max(max_len, int(trained * factor))
    return rope, max_len


def _factors(scaling: Settings, name: str, count: int) -> Array:
    label = f"each of {name} in config.json"
    return np.array([checks.positive(label, x) for x in scaling.one_each(name, count)], np.float32)


def _yarn(rope: Rope, scaling: Settings, factor: float, trained: int) -> None:
    def pair_with(turns: float) -> float:
        """The index of the frequency that turns so often within the trained length."""
        return float(
            rope.dim / 2 * exact.log(trained / (2 * math.pi * turns)) / exact.log(rope.base)
        )

    growth = partial(yarn_growth, factor)
    start = pair_with(scaling.number("beta_fast", 32))
    stop = pair_with(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", True):
        start, stop = math.floor(start), math.ceil(stop)
    start, stop = max(start, 0), min(stop, rope.dim - 1)
    ramp = (np.arange(rope.dim // 2) - start) / (stop - start or 1e-3)
    rope.slow_down(factor, np.clip(ramp, 0, 1))
    default = growth(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        default = growth(scaling.number("mscale")) / growth(scaling.number("mscale_all_dim"))
    rope.magnitude = scaling.number("attention_factor", default)
