"""HRM-Text: a fast stack that runs several times for each run of a slow one. Each has a state."""

from dataclasses import replace

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Matrix, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Model, run_layers
from ..layers.prenorm import PreNormLayer
from ..layers.rope import read_rope
from ..layers.sizes import read_sizes
from ..weights.reader import Weights


class HrmText(Model):
    """HRM-Text, which has a slow stack and a fast one. A loop is one cycle of the slow stack."""

    looped = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.require(attention_bias=False, mlp_bias=False, is_causal=True)
        self.sizes = sizes = read_sizes(
            config.without("num_key_value_heads").with_defaults(head_dim=128)
        )
        self.rope, self.max_len = read_rope(config, sizes.head_dim, weights.warn)
        self.default_loops = config.size("H_cycles", 2)
        self.has_two_way_prompt = config.flag("prefix_lm", True)
        usual_scale = 1 / config.number("initializer_range", 0.02)
        self.embedding_scale = config.number("embedding_scale", usual_scale)
        self.embedding, self.unembedding = weights.embedding_and_head(
            "model.embed_tokens",
            "lm_head",
            sizes.vocab,
            sizes.hidden,
            tied=config.flag("tie_word_embeddings"),
        )
        self.norm = weights.plain_norm(sizes.hidden, sizes.eps)
        self.first_fast_state = weights.vector(weights.floats("model.z_L_init", sizes.hidden))
        count = config.size("num_layers_per_stack", config.get("num_hidden_layers"))
        fast, self.slow = (
            [
                self.read_layer(config, weights.under(f"model.{x}_module.layers.{i}"))
                for i in range(count)
            ]
            for x in "LH"
        )
        self.fast_cycles = [
            list(map(_with_own_cache, fast)) for _ in range(config.size("L_cycles", 3))
        ]

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        slow = ops.embed(self.embedding, self.embedding_scale)
        zeros = ops.pointwise("scale", slow, constant=0.0)
        return slow, ops.pointwise("shift_columns", zeros, constant=self.first_fast_state)

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor, ...]:
        slow, fast = state
        for layers in self.fast_cycles:
            fast = ops.norm(run_layers(ops, layers, ops.pointwise("add", fast, slow)), self.norm)
        slow = ops.norm(run_layers(ops, self.slow, ops.pointwise("add", slow, fast)), self.norm)
        return slow, fast

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (state[0],)

    def read_layer(self, config: Settings, weights: Weights) -> PreNormLayer:
        sizes, activation = self.sizes, read_activation(config, "hidden_act", "silu")
        is_fused = not weights.has("self_attn.q_proj.weight")  # the released form
        attention, mlp = weights.under("attn" if is_fused else "self_attn"), weights.under("mlp")
        halves = (
            {"gate_up_proj": 2 * sizes.inner}
            if is_fused
            else dict.fromkeys(("gate_proj", "up_proj"), sizes.inner)
        )
        return PreNormLayer(
            before_mixer=self.norm,
            mixer=SelfAttention(
                qkv=self.read_projections(attention, is_fused),
                spec=attention_spec(sizes, self.rope, has_two_way_runs=self.has_two_way_prompt),
                out=attention.linear({"o_proj": sizes.hidden}, sizes.heads * sizes.head_dim),
                gated=True,
            ),
            before_mlp=self.norm,
            mlp=Mlp(
                up=mlp.linear(halves, sizes.hidden, activation=activation, gated=True),
                down=mlp.linear({"down_proj": sizes.hidden}, sizes.inner),
            ),
        )

    def read_projections(self, weights: Weights, is_fused: bool) -> Matrix:
        width, hidden = self.sizes.heads * self.sizes.head_dim, self.sizes.hidden
        if is_fused:  # the gate is stored first
            order = np.roll(np.arange(4 * width), -width)
            return weights.linear({"gqkv_proj": 4 * width}, hidden, order=order)
        return weights.linear({f"{x}_proj": width for x in ("q", "k", "v", "gate")}, hidden)


def _with_own_cache(layer: PreNormLayer) -> PreNormLayer:
    """A layer on the same weights. Each `Attention` object has its own KV layer."""
    assert isinstance(layer.mixer, SelfAttention)
    return replace(layer, mixer=replace(layer.mixer, spec=replace(layer.mixer.spec)))
