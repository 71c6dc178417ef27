"""Huginn: a prelude whose output is injected into every loop of a recurrent state, and a coda."""

import math
from dataclasses import dataclass

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Array, Norm, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.mlp import Mlp
from ..layers.model import Model, run_layers
from ..layers.rope import Rope
from ..layers.sizes import Sizes
from ..util import exact
from ..weights.reader import Weights


@dataclass(frozen=True, kw_only=True)
class HuginnLayer:
    before_attention: Norm
    attention: SelfAttention
    after_attention: Norm
    before_mlp: Norm
    mlp: Mlp
    after_mlp: Norm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = self.attention(ops, ops.norm(x, self.before_attention), residual=x)
        x = ops.norm(x, self.after_attention)
        x = self.mlp(ops, ops.norm(x, self.before_mlp), residual=x)
        return ops.norm(x, self.after_mlp)


class Huginn(Model):
    looped = True
    extra_eos = ("<|begin_text|>", "<|end_text|>", "<|end_turn|>")

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.require(
            qk_bias=True,
            bias=False,
            tie_embeddings=True,
            injection_type="linear",
            state_init="like-init",
            architecture_class_name="RecurrentGPT",
            block_class_name="SandwichBlock",
            norm_class_name="RMSNorm_llama",
            mlp_class_name="GatedMLP",
            nonlin_name="SiLU",
            test_time_noise=0,
        )
        hidden, heads = config.size("n_embd"), config.size("n_heads")
        config.require(num_key_value_heads=heads, head_dim=hidden // heads)
        self.sizes = sizes = Sizes(
            vocab=config.size("padded_vocab_size", config.size("vocab_size")),
            hidden=hidden,
            inner=config.size("intermediate_size"),
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            eps=config.number("norm_eps"),
        )
        self.rope = Rope(sizes.head_dim, config.number("rope_base"))
        self.max_len = config.size("block_size")
        self.default_loops = config.size("mean_recurrence")
        initial = config.section("init_values")
        self.embedding_scale = initial.number("embed_scale", math.sqrt(hidden))
        spread = initial.number("std", math.sqrt(0.4 / hidden)) * self.embedding_scale
        self.noise = (exact.normal_quantiles() * spread).astype(np.float32)

        def layers(stage: str, count: str) -> list[HuginnLayer]:
            indices = range(config.size(f"n_layers_in_{count}", least=0))
            return [self.read_layer(weights.under(f"transformer.{stage}.{i}")) for i in indices]

        self.embedding, self.unembedding = weights.embedding_and_head(
            "transformer.wte", "lm_head", sizes.vocab, hidden, tied=True
        )
        self.prelude_layers = layers("prelude", "prelude")
        # The adapter's half that reads the prelude gives the same sum in every loop.
        adapter = "transformer.adapter.weight", (hidden, 2 * hidden)
        self.inject = weights.rearranged(*adapter, lambda x: x[:, hidden:])
        self.recur = weights.rearranged(*adapter, lambda x: x[:, :hidden])
        self.core_layers = layers("core_block", "recurrent_block")
        self.coda_layers = layers("coda", "coda")
        self.norm = weights.norm("transformer.ln_f", hidden, sizes.eps)

    def read_layer(self, weights: Weights) -> HuginnLayer:
        hidden, inner, eps = self.sizes.hidden, self.sizes.inner, self.sizes.eps
        return HuginnLayer(
            before_attention=weights.norm("norm_1", hidden, eps),
            attention=self.read_attention(weights.under("attn")),
            after_attention=weights.norm("norm_2", hidden, eps),
            before_mlp=weights.norm("norm_3", hidden, eps),
            mlp=Mlp(
                up=weights.linear({"mlp.fc": 2 * inner}, hidden, activation="silu", gated=True),
                down=weights.linear({"mlp.proj": hidden}, inner),
            ),
            after_mlp=weights.norm("norm_4", hidden, eps),
        )

    def read_attention(self, weights: Weights) -> SelfAttention:
        sizes, hidden = self.sizes, self.sizes.hidden
        # Huginn rotates neighbours. Reordering each query and key head makes that the usual halves.
        neighbours = np.arange(2 * hidden).reshape(-1, sizes.head_dim // 2, 2)
        order = np.concatenate(
            [neighbours.swapaxes(1, 2).ravel(), np.arange(2 * hidden, 3 * hidden)]
        )
        qk_bias = weights.floats("qk_bias", 2, 1, sizes.heads, sizes.head_dim)
        bias = weights.join([qk_bias.ravel(), np.zeros(hidden, np.float32)])
        return SelfAttention(
            qkv=weights.linear({"Wqkv": 3 * hidden}, hidden, bias=bias, order=order),
            spec=attention_spec(sizes, self.rope),
            out=weights.linear({"proj": hidden}, hidden),
        )

    def initial_state(self, positions: Array, noise: bool) -> tuple[Array, ...]:
        """The initial noise.

        It is keyed by position alone, so answers repeat and prefixes can be shared.
        """
        if not noise:
            return (np.zeros((len(positions), self.sizes.hidden), np.float32),)
        picks = [
            exact.random_shorts(position, self.sizes.hidden) for position in positions.tolist()
        ]
        return (self.noise[np.stack(picks)],)

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        x = run_layers(ops, self.prelude_layers, ops.embed(self.embedding, self.embedding_scale))
        return (ops.linear(x, self.inject),)

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        x, injected = state
        return (run_layers(ops, self.core_layers, ops.linear(x, self.recur, residual=injected)),)

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        x = run_layers(ops, self.coda_layers, ops.norm(state[0], self.norm))
        return (ops.norm(x, self.norm),)
