"""Llama, and the families that differ from it in a detail: Mistral, Qwen2 and Qwen3."""

from ..backends.base import Ops, Tensor
from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.model import Layer, Model, Sizes, through
from ..layers.rope import read_rope


class Llama(Model):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config.require(hidden_act="silu", is_causal=True)
        config.forbid("rope_interleaved")
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.sizes = sizes = Sizes(
            vocab=config.size("vocab_size"),
            hidden=hidden,
            inner=config.size("intermediate_size"),
            heads=heads,
            kv_heads=config.size("num_key_value_heads", heads),
            head_dim=config.size("head_dim", self.default_head_dim(hidden, heads)),
            eps=config.number("rms_norm_eps", 1e-6),
        )
        self.rope = read_rope(config, sizes.head_dim)
        self.sliding_window = self.read_window(config)
        self.embedding, self.unembedding = weights.embedding_and_head(
            "model.embed_tokens",
            "lm_head",
            (sizes.vocab, hidden),
            config.flag("tie_word_embeddings"),
        )
        count = config.size("num_hidden_layers")
        layers = [self.read_layer(config, weights, f"model.layers.{i}") for i in range(count)]
        # With one loop the last layer can be the coda, where it skips the rows that nobody reads.
        split = count if self.looped else count - 1
        self.prelude_layers, self.core_layers, self.coda_layers = [], layers[:split], layers[split:]
        self.norm = weights.vector("model.norm", hidden)

    def default_head_dim(self, hidden: int, heads: int) -> int:
        return hidden // heads

    def read_window(self, config: Settings) -> int | None:
        return config.size("sliding_window") if config.get("sliding_window") else None

    def read_biases(self, config: Settings) -> tuple[bool, bool, bool]:
        """Whether the QKV projection, the attention output and the MLP have biases."""
        return config.flag("attention_bias"), config.flag("attention_bias"), config.flag("mlp_bias")

    def read_layer(self, config: Settings, weights: Weights, at: str) -> Layer:
        sizes, (qkv_bias, out_bias, mlp_bias) = self.sizes, self.read_biases(config)
        q, kv, hidden = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim, sizes.hidden
        qkv = {f"{at}.self_attn.{x}_proj": size for x, size in zip("qkv", (q, kv, kv), strict=True)}
        gate_up = {f"{at}.mlp.{x}_proj": sizes.inner for x in ("gate", "up")}
        return Layer(
            sizes,
            attention_norm=weights.vector(f"{at}.input_layernorm", hidden),
            qkv=weights.linear(qkv, hidden, qkv_bias),
            attention_out=weights.linear({f"{at}.self_attn.o_proj": hidden}, q, out_bias),
            mlp_norm=weights.vector(f"{at}.post_attention_layernorm", hidden),
            gate_up=weights.linear(gate_up, hidden, mlp_bias, gated=True),
            down=weights.linear({f"{at}.mlp.down_proj": hidden}, sizes.inner, mlp_bias),
        )

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        x = through(ops, self.core_layers, state[0])
        return (ops.norm(x, self.norm, self.sizes.eps) if self.looped else x,)

    def coda(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        x = through(ops, self.coda_layers, x, final=True)
        return (x if self.looped else ops.norm(x, self.norm, self.sizes.eps),)


class Mistral(Llama):
    def read_window(self, config: Settings) -> int | None:
        return super().read_window(config) if "sliding_window" in config.values else 4096


class Qwen2(Mistral):
    def read_window(self, config: Settings) -> int | None:
        kinds = config.get("layer_types")
        if kinds is None:
            slides = config.size("max_window_layers", 28, 0) < config.size("num_hidden_layers")
        elif any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            config.refuse("layer_types")
        else:
            slides = "sliding_attention" in kinds
        return super().read_window(config) if config.flag("use_sliding_window") and slides else None

    def read_biases(self, config: Settings) -> tuple[bool, bool, bool]:
        return True, False, False


class Qwen3(Qwen2):
    def default_head_dim(self, hidden: int, heads: int) -> int:
        return 128

    def read_biases(self, config: Settings) -> tuple[bool, bool, bool]:
        return config.flag("attention_bias"), config.flag("attention_bias"), False

    def read_layer(self, config: Settings, weights: Weights, at: str) -> Layer:
        layer = super().read_layer(config, weights, at)
        q, k = (weights.vector(f"{at}.self_attn.{x}_norm", self.sizes.head_dim) for x in "qk")
        layer.qk_norm = q, k
        return layer
