"""Huginn: a prelude whose output is injected into every loop of a recurrent state, and a coda."""

import math

import numpy as np

from ..backends.base import Array, Ops, Tensor
from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.model import Layer, Model, Sizes, through
from ..layers.rope import Rope
from ..util import exact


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
        vocab = config.size("padded_vocab_size", config.size("vocab_size"))
        inner, eps = config.size("intermediate_size"), config.number("norm_eps")
        self.sizes = Sizes(vocab, hidden, inner, heads, heads, hidden // heads, eps)
        self.rope = Rope(hidden // heads, config.number("rope_base"), config.size("block_size"))
        self.default_loops = config.size("mean_recurrence")
        initial = config.section("init_values")
        self.scale = initial.number("embed_scale", math.sqrt(hidden))
        spread = initial.number("std", math.sqrt(0.4 / hidden)) * self.scale
        self.noise = (exact.normal_quantiles() * spread).astype(np.float32)

        def layers(stage: str, count: str) -> list[Layer]:
            indices = range(config.size(f"n_layers_in_{count}", least=0))
            return [self.read_layer(weights, f"transformer.{stage}.{i}") for i in indices]

        self.embedding, self.unembedding = weights.embedding_and_head(
            "transformer.wte", "lm_head", (vocab, hidden), tied=True
        )
        self.prelude_layers = layers("prelude", "prelude")
        # The adapter's half that reads the prelude gives the same sum in every loop.
        adapter = weights.array("transformer.adapter.weight", hidden, 2 * hidden)
        self.inject, self.recur = (
            weights.matrix(adapter[:, hidden:]),
            weights.matrix(adapter[:, :hidden]),
        )
        self.core_layers = layers("core_block", "recurrent_block")
        self.coda_layers = layers("coda", "coda")
        self.norm = weights.vector("transformer.ln_f", hidden)

    def read_layer(self, weights: Weights, at: str) -> Layer:
        sizes, hidden = self.sizes, self.sizes.hidden
        # Huginn rotates neighbours. Reordering each query and key head makes that the usual halves.
        order = np.arange(3 * hidden)
        order[: 2 * hidden] = (
            order[: 2 * hidden].reshape(-1, sizes.head_dim // 2, 2).swapaxes(1, 2).ravel()
        )
        bias = np.zeros(3 * hidden, np.float32)
        bias[: 2 * hidden] = weights.floats(
            f"{at}.attn.qk_bias", 2, 1, sizes.heads, sizes.head_dim
        ).ravel()
        qkv = weights.array(f"{at}.attn.Wqkv.weight", 3 * hidden, hidden)
        return Layer(
            sizes,
            attention_norm=weights.vector(f"{at}.norm_1", hidden),
            qkv=weights.matrix(qkv, bias[order], order),
            attention_out=weights.linear({f"{at}.attn.proj": hidden}, hidden),
            after_attention=weights.vector(f"{at}.norm_2", hidden),
            mlp_norm=weights.vector(f"{at}.norm_3", hidden),
            gate_up=weights.linear({f"{at}.mlp.fc": 2 * sizes.inner}, hidden, gated=True),
            down=weights.linear({f"{at}.mlp.proj": hidden}, sizes.inner),
            after_mlp=weights.vector(f"{at}.norm_4", hidden),
            norms_the_sum=True,
        )

    def start(self, positions: Array, noise: bool) -> tuple[Array, ...]:
        """Keyed by position alone, so that answers repeat and prefixes can be shared."""
        if not noise:
            return (np.zeros((len(positions), self.sizes.hidden), np.float32),)
        picks = [
            exact.random_shorts(position, self.sizes.hidden) for position in positions.tolist()
        ]
        return (self.noise[np.stack(picks)],)

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        x = through(ops, self.prelude_layers, ops.embed(self.embedding, self.scale))
        return (ops.linear(x, self.inject),)

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        x, injected = state
        return (through(ops, self.core_layers, ops.linear(x, self.recur, residual=injected)),)

    def coda(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        x = through(ops, self.coda_layers, ops.norm(x, self.norm, self.sizes.eps), final=True)
        return (ops.norm(x, self.norm, self.sizes.eps),)
