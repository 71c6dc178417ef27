"""What every model is: a prelude, a core that runs once for each loop, and a coda."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ..backends.base import Array, Matrix, Ops, Tensor, Vector
from .rope import Rope


@dataclass(frozen=True)
class Sizes:
    vocab: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"num_key_value_heads ({self.kv_heads}) in config.json must divide the number of "
                f"attention heads ({self.heads})"
            )
        if self.head_dim % 2:
            raise ValueError(f"RoPE needs an even head_dim, but config.json gives {self.head_dim}")


@dataclass
class Layer:
    """Attention, then a gated MLP. Sandwich layers norm after each as well as before."""

    sizes: Sizes
    attention_norm: Vector
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix
    qk_norm: tuple[Vector, Vector] | None = None
    after_attention: Vector | None = None
    after_mlp: Vector | None = None
    norms_the_sum: bool = False  # whether a sandwich norm comes after the residual is added

    def __call__(self, ops: Ops, x: Tensor, index: int, last: bool) -> Tensor:
        eps = self.sizes.eps
        qkv = ops.linear(ops.norm(x, self.attention_norm, eps), self.qkv)
        mixed = ops.attend(qkv, index, self.sizes.heads, self.qk_norm, eps)
        if last:  # the cache is written, and nothing else of the other rows is ever read
            x, mixed = ops.wanted(x), ops.wanted(mixed)
        x = self._join(ops, x, mixed, self.attention_out, self.after_attention)
        inner = ops.linear(ops.norm(x, self.mlp_norm, eps), self.gate_up)
        return self._join(ops, x, inner, self.down, self.after_mlp)

    def _join(
        self, ops: Ops, x: Tensor, branch: Tensor, out: Matrix, norm: Vector | None
    ) -> Tensor:
        if norm is None:
            return ops.linear(branch, out, residual=x)
        if self.norms_the_sum:
            return ops.norm(ops.linear(branch, out, residual=x), norm, self.sizes.eps)
        return ops.norm(ops.linear(branch, out), norm, self.sizes.eps, residual=x)


def through(ops: Ops, layers: list[Layer], x: Tensor, final: bool = False) -> Tensor:
    """Run a stage's layers. The final stage returns only the wanted rows."""
    for index, layer in enumerate(layers):
        x = layer(ops, x, index, final and layer is layers[-1])
    return ops.wanted(x) if final and not layers else x


class Model(ABC):
    """A row's state is a tuple of tensors. The core replaces the first; the others stay."""

    sizes: Sizes
    rope: Rope
    embedding: Matrix
    unembedding: Matrix
    prelude_layers: list[Layer]
    core_layers: list[Layer]
    coda_layers: list[Layer]
    looped = False
    default_loops = 1
    exit_gate: Matrix | None = None
    sliding_window: int | None = None
    extra_eos: tuple[str, ...] = ()  # tokens that end a turn, though no config says so

    def relative_costs(self, loops: int) -> tuple[float, float]:
        """Attending to one position, and the head, as shares of a row's way through the layers."""
        s = self.sizes
        layers = len(self.prelude_layers) + loops * len(self.core_layers) + len(self.coda_layers)
        layer = s.hidden * (2 * (s.heads + s.kv_heads) * s.head_dim + 3 * s.inner)
        # Attention's short chains and softmax run at about two thirds of a matmul's speed.
        return 1.5 * 2 * s.heads * s.head_dim / layer, s.vocab * s.hidden / (layer * max(layers, 1))

    def start(self, positions: Array, noise: bool) -> tuple[Array, ...]:
        """Parts of the state that are made on the host. They come before the prelude's."""
        return ()

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        return (ops.embed(self.embedding),)

    @abstractmethod
    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]: ...

    @abstractmethod
    def coda(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        """What the head reads, for the wanted rows."""

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        return (ops.linear(x, self.unembedding),)

    def gate(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        """The logit of the chance that a row exits now."""
        return (ops.linear(x, self.exit_gate),)
