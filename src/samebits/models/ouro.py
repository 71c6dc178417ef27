"""Ouro: looped Llama layers with sandwich norms, and a trained gate for exiting early."""

from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.model import Layer
from .llama import Llama


class Ouro(Llama):
    looped = True
    extra_eos = ("<|endoftext|>", "<|im_end|>")

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.forbid("use_sliding_window", "sliding_window", "rope_scaling", "tie_word_embeddings")
        # The authors' threshold picks a readout after running every loop; ours skips loops.
        config.require(early_exit_step=None, early_exit_threshold=1.0)
        config.require(layer_types=["full_attention"] * config.size("num_hidden_layers"))
        config.section("rope_parameters").require(rope_type="default", type="default")
        self.default_loops = config.size("total_ut_steps")
        super().__init__(config, weights)
        gate = "model.early_exit_gate"
        self.exit_gate = weights.matrix(
            weights.array(f"{gate}.weight", 1, self.sizes.hidden), weights.floats(f"{gate}.bias", 1)
        )

    def read_layer(self, config: Settings, weights: Weights, at: str) -> Layer:
        layer, hidden = super().read_layer(config, weights, at), self.sizes.hidden
        layer.after_attention = weights.vector(f"{at}.input_layernorm_2", hidden)
        layer.after_mlp = weights.vector(f"{at}.post_attention_layernorm_2", hidden)
        return layer
