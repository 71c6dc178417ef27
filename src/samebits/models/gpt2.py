"""GPT-2: learned positions, LayerNorm, biases throughout, and an ungated MLP."""

import math

from ..backends.ops import Ops
from ..backends.specs import BY_POSITION, Activation, Matrix, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Decoder, Layer
from ..layers.prenorm import PreNormLayer
from ..layers.sizes import Sizes
from ..weights.reader import Weights


class Gpt2(Decoder):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config.forbid("add_cross_attention")
        config.require(is_causal=True)
        hidden, heads = config.size("n_embd", 768), config.size("n_head", 12)
        self.sizes = sizes = Sizes(
            vocab=config.size("vocab_size", 50257),
            hidden=hidden,
            inner=config.size("n_inner", 4 * hidden),
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            eps=config.number("layer_norm_epsilon", 1e-5),
        )
        self.max_len = config.size("n_positions", 1024)
        tied = config.flag("tie_word_embeddings", True)
        self.embedding, self.unembedding = weights.embedding_and_head(
            "transformer.wte", "lm_head", sizes.vocab, hidden, tied=tied
        )
        self.positions = weights.table("transformer.wpe", self.max_len, hidden)
        self.layers = [
            self.read_layer(config, weights.under(f"transformer.h.{index}"), index)
            for index in range(config.size("n_layer", 12))
        ]
        self.norm = weights.layer_norm("transformer.ln_f", hidden, sizes.eps)

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        sizes, hidden = self.sizes, self.sizes.hidden
        width = sizes.heads * sizes.head_dim
        activation = read_activation(config, "activation_function", "gelu_new")
        scale = 1 / math.sqrt(sizes.head_dim) if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        return PreNormLayer(
            before_mixer=weights.layer_norm("ln_1", hidden, sizes.eps),
            mixer=SelfAttention(
                qkv=_conv1d(weights.under("attn.c_attn"), hidden, 3 * width),
                spec=attention_spec(sizes, rope=None, scale=scale),
                out=_conv1d(weights.under("attn.c_proj"), width, hidden),
            ),
            before_mlp=weights.layer_norm("ln_2", hidden, sizes.eps),
            mlp=Mlp(
                up=_conv1d(weights.under("mlp.c_fc"), hidden, sizes.inner, activation),
                down=_conv1d(weights.under("mlp.c_proj"), sizes.inner, hidden),
            ),
        )

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        positions = ops.embed(self.positions, ids=BY_POSITION)
        return (ops.pointwise("add", ops.embed(self.embedding), positions),)


def _conv1d(
    weights: Weights, inputs: int, outputs: int, activation: Activation | None = None
) -> Matrix:
    """A linear layer whose weight is stored transposed."""
    bias = weights.floats("bias", outputs)
    return weights.rearranged(
        "weight", (inputs, outputs), lambda x: x.T, bias, activation=activation
    )
