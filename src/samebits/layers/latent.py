"""Latent attention: all heads share one cached latent, and one small key that RoPE turns.

Every row folds the latent's expansion into its query and its output, in prefill as in decode. The
expanded form would round otherwise, so no row ever takes it.
"""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from ..backends.entries import Entries, EntryAttention, Indexer
from ..backends.ops import Ops
from ..backends.specs import Matrix, Norm, Rotation, Tensor
from ..checkpoints.config.settings import Settings
from ..weights.reader import Weights
from .rope import Rope, yarn_growth
from .sizes import Sizes

DEFAULTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}


class Selector(Protocol):
    """An indexer with its projections."""

    @property
    def spec(self) -> Indexer: ...

    def __call__(self, ops: Ops, x: Tensor, low_rank_query: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    query_down: tuple[Matrix, Norm] | None
    query: Matrix  # the parts of all heads that meet the latent, and then those for the small key
    down: Matrix  # the latent, and then the small key
    latent_norm: Norm
    absorb: Matrix  # from each head's query to the latent
    expand: Matrix  # from each head's mixed latent to its value
    out: Matrix
    rotation: Rotation | None
    spec: EntryAttention
    selector: Selector | None  # without one, a spec with an indexer takes the latest selection

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        residual: Tensor | None = None,
        selections: list[Tensor] | None = None,
    ) -> Tensor:
        """Attend. `selections` has the earlier layers' selections, and gains this layer's."""
        heads, rank, low_rank = self.spec.heads, self.latent_norm.width, x
        if self.query_down:
            low_rank = ops.norm(ops.linear(x, self.query_down[0]), self.query_down[1])
        query, down = ops.linear(low_rank, self.query), ops.linear(x, self.down)
        absorbed = heads * self.absorb.spec.inputs
        q = ops.linear(ops.columns(query, 0, absorbed), self.absorb)
        entry = ops.norm(ops.columns(down, 0, rank), self.latent_norm)
        if self.spec.key_dim > rank:
            small_q = ops.columns(query, absorbed, self.query.spec.outputs)
            small_key = ops.columns(down, rank, self.spec.key_dim)
            if self.rotation:
                small_q = ops.rotate(small_q, self.rotation._replace(heads=heads))
                small_key = ops.rotate(small_key, self.rotation)
            q, entry = ops.join(q, small_q, groups=heads), ops.join(entry, small_key)
        selections = [] if selections is None else selections
        if self.selector:
            selections.append(self.selector(ops, x, low_rank))
        mixed = ops.attend_to_entries(q, entry, self.spec, selections[-1] if selections else None)
        return ops.linear(ops.linear(mixed, self.expand), self.out, residual)

    @classmethod
    def read(
        cls,
        config: Settings,
        weights: Weights,
        sizes: Sizes,
        rope: Rope | None,
        *,
        eps: float = 1e-6,
        selector: Selector | None = None,
        indexer: Indexer | None = None,
    ) -> Self:
        """Read the layer's weights.

        `eps` belongs to the two inner norms. `indexer` is an earlier layer's, if this layer shares
        one.
        """
        config.require(num_key_value_heads=sizes.heads)
        heads, hidden, bias = sizes.heads, sizes.hidden, config.flag("attention_bias")
        rank, small = config.size("kv_lora_rank"), config.size("qk_rope_head_dim", least=0)
        plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
        query_down, name, inputs = None, "q_proj", hidden
        if low_rank := config.optional_size("q_lora_rank"):
            matrix = weights.linear({"q_a_proj": low_rank}, hidden, bias=bias)
            query_down = matrix, weights.norm("q_a_layernorm", low_rank, eps)
            name, inputs = "q_b_proj", low_rank
        rows = np.arange(heads * (plain + small)).reshape(heads, -1)
        order = np.concatenate(np.hsplit(rows, [plain]), axis=None)
        absorb, expand = _read_expansions(weights, heads, rank, plain, value)
        interleaved = config.flag("rope_interleave", True)
        return cls(
            query_down=query_down,
            query=weights.linear({name: len(order)}, inputs, order=order),
            down=weights.linear({"kv_a_proj_with_mqa": rank + small}, hidden, bias=bias),
            latent_norm=weights.norm("kv_a_layernorm", rank, eps),
            absorb=absorb,
            expand=expand,
            out=weights.linear({"o_proj": hidden}, heads * value, bias=bias),
            rotation=Rotation(rope, interleaved=interleaved) if rope else None,
            spec=EntryAttention(
                heads=heads,
                entries=Entries(width=rank + small),
                key_dim=rank + small,
                value_dim=rank,
                scale=_yarn_scale(config) / float(np.sqrt(plain + small)),
                indexer=selector.spec if selector else indexer,
            ),
            selector=selector,
        )


def _read_expansions(
    weights: Weights, heads: int, rank: int, key_dim: int, value_dim: int
) -> tuple[Matrix, Matrix]:
    """The two halves of `kv_b_proj`, with the keys' half transposed, as a GGUF file has them."""
    if weights.has("k_b_proj.weight"):
        return (
            weights.by_heads("k_b_proj.weight", (heads * rank, key_dim), heads),
            weights.by_heads("v_b_proj.weight", (heads * value_dim, rank), heads),
        )

    def keys(x: Any) -> Any:
        return x.reshape(heads, -1, rank)[:, :key_dim].swapaxes(1, 2).reshape(-1, key_dim)

    def values(x: Any) -> Any:
        return x.reshape(heads, -1, rank)[:, key_dim:].reshape(-1, rank)

    tensor = "kv_b_proj.weight", (heads * (key_dim + value_dim), rank)
    return weights.by_heads(*tensor, heads, keys), weights.by_heads(*tensor, heads, values)


def _yarn_scale(config: Settings) -> float:
    """The factor by which YaRN raises whole scores, besides lengthening the turned dimensions."""
    scaling = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    is_scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    weight = scaling.optional_number("mscale_all_dim") if is_scaled else None
    growth = yarn_growth(scaling.number("factor"), weight) if weight else 1.0
    return growth * growth
