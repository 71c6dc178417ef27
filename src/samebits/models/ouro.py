"""Ouro: looped layers with sandwich norms, and a trained gate for exiting early."""

from dataclasses import dataclass

from ..backends.ops import Norm, Ops, Tensor
from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.attention import SelfAttention
from ..layers.mlp import Mlp
from ..layers.model import Layer, LoopedDecoder
from .llama import Llama


@dataclass(frozen=True, kw_only=True)
class OuroLayer:
    before_attention: Norm
    attention: SelfAttention
    after_attention: Norm
    before_mlp: Norm
    mlp: Mlp
    after_mlp: Norm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        mixed = self.attention(ops, ops.norm(x, self.before_attention))
        x = ops.norm(mixed, self.after_attention, residual=x)
        return ops.norm(self.mlp(ops, ops.norm(x, self.before_mlp)), self.after_mlp, residual=x)


class Ouro(LoopedDecoder, Llama):
    extra_eos = ("<|endoftext|>", "<|im_end|>")

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.forbid("use_sliding_window", "sliding_window", "rope_scaling", "tie_word_embeddings")
        # The authors' threshold picks a readout after running every loop; ours skips loops.
        config.require(early_exit_step=None, early_exit_threshold=1.0)
        config.require(layer_types=["full_attention"] * config.size("num_hidden_layers"))
        config.section("rope_parameters").require(rope_type="default", type="default")
        self.default_loops = config.size("total_ut_steps")
        super().__init__(config, weights)
        self.exit_gate = weights.linear(
            {"model.early_exit_gate": 1},
            self.sizes.hidden,
            bias=True,
            float32_out=True,
            decides=True,
        )

    def read_layer(self, config: Settings, weights: Weights) -> Layer:
        def norm(module: str) -> Norm:
            return weights.norm(module, self.sizes.hidden, self.sizes.eps)

        return OuroLayer(
            before_attention=norm("input_layernorm"),
            attention=self.read_attention(config, weights.under("self_attn")),
            after_attention=norm("input_layernorm_2"),
            before_mlp=norm("post_attention_layernorm"),
            mlp=Mlp.read(weights.under("mlp"), self.sizes, "silu", bias=config.flag("mlp_bias")),
            after_mlp=norm("post_attention_layernorm_2"),
        )
