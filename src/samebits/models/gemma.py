"""Gemma 2 and 3: sandwich norms with a weight of 1 + w, and sliding windows in most layers."""

import math

from ..backends.ops import Ops
from ..backends.specs import Attention, Groupwise, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import attention_spec, read_head_norms
from ..layers.decoder import StandardDecoder
from ..layers.kinds import FULL, SLIDING, read_layer_types, read_windows
from ..layers.model import Layer
from ..layers.rope import Rope, read_ropes
from ..layers.sandwich import SandwichLayer
from ..layers.siglip import SiglipTower
from ..weights.reader import Weights

DEFAULTS: dict[str, float | None] = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


GEMMA3_DEFAULTS = DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}


class Gemma2(StandardDecoder):
    """Gemma 2. Every other layer has a window, and attention scores and logits have soft caps."""

    defaults = DEFAULTS
    activation_setting = ("hidden_activation", "gelu_pytorch_tanh")
    norm_offset = 1.0
    may_have_mlp_bias = False
    is_tied_by_default = True
    overflows_float16 = True

    def read_settings(self, config: Settings, weights: Weights) -> None:
        if self.causal:
            config.forbid("use_bidirectional_attention")  # only Gemma 3 has that
        self.embedding_scale = math.sqrt(config.size("hidden_size"))
        self.logit_cap = config.optional_number("final_logit_softcapping")

    def read_windows(self, config: Settings) -> list[int | None]:
        return read_windows(config, lambda index: index % 2 == 0)

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        return SandwichLayer(
            before_attention=self.read_norm(weights, "input_layernorm"),
            attention=self.read_attention(config, weights.under("self_attn"), index),
            after_attention=self.read_norm(weights, "post_attention_layernorm"),
            before_mlp=self.read_norm(weights, "pre_feedforward_layernorm"),
            mlp=self.read_mlp(config, weights.under("mlp"), index),
            after_mlp=self.read_norm(weights, "post_feedforward_layernorm"),
        )

    def read_attention_spec(self, config: Settings, weights: Weights, index: int) -> Attention:
        return attention_spec(
            self.sizes,
            self.rope,
            scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
            window=self.windows[index],
            softcap=config.optional_number("attn_logit_softcapping"),
        )


class Gemma3(Gemma2):
    """Gemma 3. Head norms replace the cap on attention scores, and windows have their own RoPE."""

    defaults = GEMMA3_DEFAULTS

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.forbid("attn_logit_softcapping")  # transformers ignores it, and vLLM obeys it
        super().read_settings(config, weights)
        self.has_two_way_images = weights.with_images
        self.pattern = config.size("sliding_window_pattern", 6)
        self.kinds = read_layer_types(config, self._slides)

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        dims = dict.fromkeys((FULL, SLIDING), self.sizes.head_dim)
        sliding_theta = config.number("rope_local_base_freq", 10000.0)
        self.ropes, max_len = read_ropes(config, dims, sliding_theta, weights.warn)
        return self.ropes[FULL], max_len

    def is_causal(self, config: Settings) -> bool:
        return super().is_causal(config) and not config.flag("use_bidirectional_attention")

    def read_windows(self, config: Settings) -> list[int | None]:
        windows = read_windows(config, self._slides)
        if config.flag("use_bidirectional_attention"):  # EmbeddingGemma's covers both sides
            return [window and window // 2 for window in windows]
        return windows

    def read_attention_spec(self, config: Settings, weights: Weights, index: int) -> Attention:
        return attention_spec(
            self.sizes,
            self.ropes[self.kinds[index]],
            scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
            window=self.windows[index],
            has_two_way_runs=self.has_two_way_images,
            **read_head_norms(weights, self.sizes, offset=1.0),
        )

    def _slides(self, index: int) -> bool:
        return (index + 1) % self.pattern != 0


class Gemma3Tower(SiglipTower):
    """SigLIP. A token is the mean of a square of patches, normed and projected."""

    def __init__(self, whole: Settings, weights: Weights, width: int) -> None:
        config = whole.section("vision_config").with_defaults(**VISION_DEFAULTS)
        config.require(model_type="siglip_vision_model")
        super().__init__(config, weights.under("model.vision_tower"))
        self.merge = self.side // math.isqrt(whole.size("mm_tokens_per_image", 256))
        projector, hidden = weights.under("model.multi_modal_projector"), self.hidden
        self.token_norm = projector.norm("mm_soft_emb_norm", hidden, self.sizes.eps, offset=1.0)
        self.projection = projector.rearranged(
            "mm_input_projection_weight", (hidden, width), lambda x: x.T
        )

    def project(self, ops: Ops, *squares: Tensor) -> tuple[Tensor]:
        total = ops.groupwise(squares[0], Groupwise(kind="add", groups=self.merge**2))
        mean = ops.pointwise("scale", total, constant=1 / self.merge**2)
        return (ops.linear(ops.norm(mean, self.token_norm), self.projection),)
