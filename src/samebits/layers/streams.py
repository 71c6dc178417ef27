"""Several residual streams, side by side in a row. Each sublayer reads a mix, and adds to all."""

from dataclasses import dataclass
from typing import Protocol, Self

from ..backends.ops import Ops
from ..backends.specs import Groupwise, Matrix, Norm, Tensor, Vector
from ..checkpoints.config.settings import Settings
from ..weights.reader import Weights
from .model import Sublayer
from .recurrent import split
from .sizes import Sizes


class Connection(Protocol):
    def __call__(self, ops: Ops, streams: Tensor, sublayer: Sublayer) -> Tensor:
        """The streams after a sublayer."""


@dataclass(frozen=True, kw_only=True)
class StreamsLayer:
    around_mixer: Connection
    mixer: Sublayer
    around_mlp: Connection
    mlp: Sublayer

    def __call__(self, ops: Ops, streams: Tensor) -> Tensor:
        return self.around_mlp(ops, self.around_mixer(ops, streams, self.mixer), self.mlp)


@dataclass(frozen=True, kw_only=True)
class StreamScores:
    """Scores that are linear in the normed streams. The first say how much of each is read."""

    norm: Norm
    matrix: Matrix
    scales: Vector
    shifts: Vector
    count: int  # of streams
    eps: float

    def __call__(self, ops: Ops, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The mix of the streams, and all the scores."""
        scores = ops.linear(ops.norm(streams, self.norm), self.matrix)
        scores = ops.pointwise("scale_columns", scores, constant=self.scales)
        scores = ops.pointwise("shift_columns", scores, constant=self.shifts)
        shares = ops.pointwise("sigmoid", ops.columns(scores, 0, self.count))
        shares = ops.pointwise("shift", shares, constant=self.eps)
        return ops.blend(shares, streams, self.count), scores

    @classmethod
    def read(
        cls, config: Settings, weights: Weights, sizes: Sizes, name: str, widths: list[int]
    ) -> Self:
        """Read the weights. `widths` has the width of each run of scores that shares a scale."""
        count, total = config.size("hc_mult", 4), sum(widths)
        scale_of = [nth for nth, width in enumerate(widths) for _ in range(width)]
        settings = {"suffix": "", "never_quantize": True, "float32_out": True}
        return cls(
            norm=weights.plain_norm(count * sizes.hidden, sizes.eps),
            matrix=weights.linear({f"{name}_fn": total}, count * sizes.hidden, **settings),  # type: ignore[arg-type]
            scales=weights.vector(weights.floats(f"{name}_scale", len(widths))[scale_of]),
            shifts=weights.vector(weights.floats(f"{name}_base", total)),
            count=count,
            eps=config.number("hc_eps", 1e-6),
        )


@dataclass(frozen=True, kw_only=True)
class HyperConnection:
    """DeepSeek's connection, which also mixes the streams by a doubly stochastic matrix."""

    scores: StreamScores
    balance: Groupwise
    norm: Norm  # of the sublayer's input

    def __call__(self, ops: Ops, streams: Tensor, sublayer: Sublayer) -> Tensor:
        (x, scores), count = self.scores(ops, streams), self.scores.count
        _, gains, square = split(ops, scores, count, count, count * count)
        kept = ops.blend(ops.groupwise(square, self.balance), streams, count)
        gains = ops.pointwise("sigmoid", gains, constant=2.0)
        return ops.blend(gains, sublayer(ops, ops.norm(x, self.norm)), 1, kept)

    @classmethod
    def read(cls, config: Settings, weights: Weights, sizes: Sizes, name: str, norm: str) -> Self:
        count, rounds = config.size("hc_mult", 4), config.size("hc_sinkhorn_iters", 20)
        scores = StreamScores.read(config, weights, sizes, name, [count, count, count * count])
        return cls(
            scores=scores,
            balance=Groupwise(kind="sinkhorn", groups=count, constant=scores.eps, rounds=rounds),
            norm=weights.norm(norm, sizes.hidden, sizes.eps),
        )
