"""Qwen 4's hashed n-gram embeddings. The table stays on disk, and the host reads a step's rows."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import MAX_HISTORY, Array, Convolution, Groupwise, Matrix, Norm, Tensor
from ..checkpoints.config.settings import Settings
from ..util import checks
from ..util.integers import ceil_div
from ..weights.disk_table import DiskTable
from ..weights.reader import Weights
from .recurrent import read_convolution, split
from .sizes import Sizes

GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's increment


@dataclass(frozen=True, kw_only=True, eq=False)
class NgramRows:
    """The embeddings of the n-grams that end at each row: a run of heads for each n from 2 on."""

    table: DiskTable
    width: int
    multipliers: Array  # for the token, and for each one before it
    primes: Array  # each head's count of rows
    offsets: Array  # each head's first row
    end_token: int

    def at(self, positions: Array, tokens: Array) -> Array:
        tokens = tokens[:, : len(self.multipliers)].astype(np.int64)
        earlier = tokens[:, 1:]  # they count only back to the latest end token
        is_end = (earlier < 0) | (earlier == self.end_token)
        earlier[np.logical_or.accumulate(is_end, 1)] = self.end_token
        hashes = np.bitwise_xor.accumulate(tokens * self.multipliers, 1)[:, 1:]
        rows = hashes.repeat(len(self.primes) // hashes.shape[1], 1) % self.primes + self.offsets
        return self.table.take(rows.ravel()).reshape(len(tokens), self.width)

    @classmethod
    def read(cls, config: Settings, weights: Weights, width: int, nth: int) -> Self:
        """`nth` counts the layers with n-grams that come before."""
        longest = checks.integer(
            "ngram_size in config.json", config.size("ngram_size", 3), 2, MAX_HISTORY + 1
        )
        heads = (longest - 1) * config.size("heads_per_ngram", 8)
        if width % heads:
            config.refuse("ple_embed_dim", f"; it must be a multiple of {heads}")
        primes = _primes_from(config.size("ngram_vocab_size_base", 20_000_000))
        sizes = np.array(list(itertools.islice(primes, nth * heads, (nth + 1) * heads)))
        unit = config.size("make_ngram_vocab_size_divisible_by", 128)
        rows = ceil_div(int(sizes.sum()), unit) * unit
        ends = config.get("ple_eos_token_id", config.get("eos_token_id"))  # the first is GGUF's
        seed = config.size("seed", 1234, least=0) + 10007 * nth
        bound = max((2**63 - 1) // config.size("vocab_size") // 2, 1)
        odd = [2 * (_split_mix(seed + GOLDEN_GAMMA * n) % bound) + 1 for n in range(1, longest + 1)]
        shards = config.size("split_ngram_parts", 512)
        found = cls(
            table=weights.disk_table("ngram_embedding", rows, width // heads, shards),
            width=width,
            multipliers=weights.integers("layer_multipliers", np.array(odd)),
            primes=weights.integers("ngram_heads_vocab_sizes", sizes),
            offsets=weights.integers("ngram_heads_offsets", np.cumsum(sizes) - sizes),
            end_token=checks.integer(
                "eos_token_id in config.json",
                ends[0] if ends and isinstance(ends, list) else ends,
                0,
            ),
        )
        if (
            min(found.primes.min() - 1, found.offsets.min()) < 0
            or (found.offsets + found.primes).max() > rows
        ):
            raise ValueError(f"the heads of {found.table.name} reach outside its {rows} rows")
        return found


@dataclass(frozen=True, kw_only=True)
class NgramInput:
    """Adds n-gram embeddings to each stream, as far as the stream agrees with their key."""

    rows: NgramRows
    keys_and_value: Matrix
    key_norm: Norm
    query_norm: Norm
    agreement: Groupwise
    convolution_norm: Norm
    convolution: Convolution

    def __call__(self, ops: Ops, streams: Tensor) -> Tensor:
        width, count = self.key_norm.width, self.key_norm.groups
        projected = ops.linear(ops.from_host(self.rows), self.keys_and_value)
        keys, value = split(ops, projected, width, width // count)
        keys, queries = ops.norm(keys, self.key_norm), ops.norm(streams, self.query_norm)
        scores = ops.groupwise(ops.pointwise("multiply", keys, queries), self.agreement)
        gates = ops.pointwise("sigmoid", ops.pointwise("signed_root", scores, constant=1e-6))
        gated = ops.blend(gates, value, 1)
        convolved = ops.convolve(ops.norm(gated, self.convolution_norm), self.convolution)
        return ops.pointwise("add", streams, ops.pointwise("add", gated, convolved))

    @classmethod
    def read(cls, config: Settings, weights: Weights, sizes: Sizes, count: int, nth: int) -> Self:
        """Read the layer's weights. `count` is the number of residual streams."""
        hidden, inputs = sizes.hidden, config.size("ple_embed_dim", sizes.hidden)

        def norm(name: str) -> Norm:
            return replace(weights.norm(name, count * hidden, sizes.eps, offset=1.0), groups=count)

        rows = NgramRows.read(config, weights.under("ple_embedding"), inputs, nth)
        taps, scale = config.size("ple_conv_kernel_size", 4), np.full(hidden, 1 / math.sqrt(hidden))
        convolution = read_convolution(
            weights.under("conv1d"), count * hidden, taps, bias=False, silu=True
        )
        return cls(
            rows=rows,
            keys_and_value=weights.linear(
                {"key_proj": count * hidden, "value_proj": hidden}, inputs
            ),
            key_norm=norm("norm_key"),
            query_norm=norm("norm_query"),
            agreement=Groupwise(kind="dot", groups=count, constant=weights.vector(scale)),
            convolution_norm=norm("norm_conv"),
            convolution=replace(convolution, dilation=len(rows.multipliers)),
        )


def _primes_from(least: int) -> Iterator[int]:
    for number in itertools.count(max(least, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def _split_mix(state: int) -> int:
    """The output of SplitMix64 that follows a state."""
    value = (state + GOLDEN_GAMMA) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ value >> shift) * factor % 2**64
    return value ^ value >> 31
