"""Ouro: looped layers with sandwich norms, and a trained gate for exiting early."""

from functools import partial

from ..checkpoints.config.settings import Settings
from ..layers.decoder import StandardDecoder
from ..layers.model import Layer, LoopedDecoder
from ..layers.sandwich import SandwichLayer
from ..weights.reader import Weights


class Ouro(LoopedDecoder, StandardDecoder):
    extra_eos = ("<|endoftext|>", "<|im_end|>")

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        self.exit_gate = weights.linear(
            {"model.early_exit_gate": 1},
            self.sizes.hidden,
            bias=True,
            float32_out=True,
            never_quantize=True,
        )

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.forbid("use_sliding_window", "sliding_window", "rope_scaling", "tie_word_embeddings")
        # The authors' threshold picks a readout after running every loop; ours skips loops.
        config.require(early_exit_step=None, early_exit_threshold=1.0)
        config.require(layer_types=["full_attention"] * config.size("num_hidden_layers"))
        config.section("rope_parameters").require(rope_type="default", type="default")
        self.default_loops = config.size("total_ut_steps")

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        norm = partial(self.read_norm, weights)

        return SandwichLayer(
            before_attention=norm("input_layernorm"),
            attention=self.read_attention(config, weights.under("self_attn"), index),
            after_attention=norm("input_layernorm_2"),
            before_mlp=norm("post_attention_layernorm"),
            mlp=self.read_mlp(config, weights.under("mlp"), index),
            after_mlp=norm("post_attention_layernorm_2"),
        )
