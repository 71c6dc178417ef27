"""The operations that models are written in. `reference/ops.py` says what each one means.

Every operation computes each row from that row's inputs alone, in an order fixed by the model's
shape and the row's position. Nothing else in the engine has to think about rounding.
"""

from typing import Protocol

from .entries import EntryAttention, Indexer, PositionPool
from .specs import (
    BY_TOKEN,
    Attention,
    Constant,
    Convolution,
    Groupwise,
    HostRows,
    Ids,
    Matrix,
    Mixture,
    Norm,
    Pointwise,
    Recurrence,
    Rotation,
    Tensor,
)


class Ops(Protocol):
    """The operations of a stage, bound to its batch and caches.

    A stage never asks the host anything.
    """

    def embed(self, table: Matrix, scale: float = 1.0, ids: Ids = BY_TOKEN) -> Tensor:
        """The table's row for each token, or for each of other ids."""

    def from_host(self, rows: HostRows) -> Tensor:
        """The values that the host has put into the batch for each row."""

    def linear(self, x: Tensor, weight: Matrix, residual: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias, activated and gated as its spec says, plus `residual`."""

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """The norm of x, plus `residual`."""

    def pointwise(
        self, kind: Pointwise, x: Tensor, y: Tensor | None = None, constant: Constant = 1.0
    ) -> Tensor:
        """x + y, x * y, x * sigmoid(y) or x * silu(y), where a `y` of one column serves for all; or
        x * c, x + c, c * tanh(x / c), c * sigmoid(x), softplus(x) or sign(x) * sqrt(max(|x|, c)).

        `c` is the constant, or a vector of one number, or of one for each column.
        """

    def groupwise(self, x: Tensor, rule: Groupwise) -> Tensor: ...

    def blend(
        self, weights: Tensor, x: Tensor, parts: int, residual: Tensor | None = None
    ) -> Tensor:
        """Weighted sums of the `parts` runs of x, side by side, plus `residual`.

        A row of `weights` is [part, sum].
        """

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        mixture: Mixture,
        residual: Tensor | None = None,
        merits: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of each row's experts, in order of id, plus `residual`.

        `merits` replace the mixture's own.
        """

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A view of some columns."""

    def join(self, *parts: Tensor, groups: int = 1) -> Tensor:
        """Tensors side by side. With groups: every part's first run, then every second run, etc."""

    def rotate(self, x: Tensor, rotation: Rotation) -> Tensor: ...

    def attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Attention,
        sinks: Tensor | None = None,
        bias_weights: Tensor | None = None,
    ) -> Tensor:
        """Rotate, cache the whole batch's keys and values, then attend through the cache.

        A layer that shares another's keys and values brings none. `sinks` has a column for each
        head, and `bias_weights` has [head, function] for the layer's basis.
        """

    def pool(self, x: Tensor, layer: PositionPool) -> Tensor:
        """Cache the whole batch's rows, and average the pools that end in it."""

    def select(self, q: Tensor, weights: Tensor | None, keys: Tensor, layer: Indexer) -> Tensor:
        """Cache the whole batch's keys, and make each row's selection. Absent weights are 1."""

    def attend_to_entries(
        self,
        q: Tensor,
        entries: Tensor,
        layer: EntryAttention,
        selection: Tensor | None = None,
        pooled: Tensor | None = None,
    ) -> Tensor:
        """Cache the whole batch's entries, then attend through the cache."""

    def convolve(self, x: Tensor, layer: Convolution, own_taps: Tensor | None = None) -> Tensor:
        """Convolve each span from its starting state, which is not changed.

        A row may write a fresh state. A row's `own_taps`, which are [tap, run of columns], are
        added to the layer's.
        """

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        steps: Tensor,
        beta: Tensor | None,
        layer: Recurrence,
    ) -> Tensor:
        """Run a recurrence token by token, with states as in `convolve`.

        `steps` and `beta` have a column a head. The delta rule takes the sigmoid of `beta`.
        """

    def take(self, x: Tensor) -> Tensor:
        """Keep only the wanted rows, which are the rows that will be read. No model calls this."""


# The operations that need all of a batch's rows, since they read its columns or its caches.
POSITIONAL = ("rotate", "attend", "pool", "select", "attend_to_entries", "convolve", "scan")
