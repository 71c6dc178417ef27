"""A GGUF file's header, and the part of config.json that most families share."""

from typing import Any, TypeAlias

from ..config.settings import Settings
from .header import Header, TensorInfo
from .types import GgufMatrix

Config: TypeAlias = dict[str, Any]

KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "is_causal": "attention.causal",
    "sliding_window": "attention.sliding_window",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_loops": "num_loops",
    "skip_loop_final_norm": "skip_loop_final_norm",
}
ROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
SLIDING, FULL = "sliding_attention", "full_attention"
# The period of full-attention layers, unless the file gives another.
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "olmo2": 4, "gpt-oss": 2}
WITHOUT_ROPE_BASE = ("bert", "gpt2", "gemma2")  # no RoPE, or llama.cpp's default is the family's


def keys_under(metadata: dict[str, Any], prefix: str, file: str) -> Settings:
    keys = {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}
    return Settings(keys, prefix, file)


class Described:
    """A GGUF header, with getters for its architecture's keys and for the config that most families
    share.
    """

    def __init__(self, name: str, header: Header) -> None:
        self.name, self.tensors = name, header.tensors
        self.architecture = str(header.metadata.get("general.architecture"))
        self.own = keys_under(header.metadata, f"{self.architecture}.", name)
        self._all = Settings(header.metadata, file=name)

    @property
    def layers(self) -> int:
        """The number of layers, without any last blocks that form a draft head."""
        count = self.own.size("block_count") - self.own.size("nextn_predict_layers", 0, least=0)
        if count > len(self.tensors):
            raise ValueError(f"{self.name} has {len(self.tensors)} tensors, for {count} layers")
        return count

    def tensor(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise ValueError(f"{self.name} lacks the tensor {name}")
        return self.tensors[name]

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def each_has(self, ending: str) -> list[bool]:
        return [f"blk.{layer}.{ending}" in self.tensors for layer in range(self.layers)]

    def numbers(self, name: str) -> list[float]:
        matrix = GgufMatrix(name, self.tensor(name))
        return matrix.floats().ravel().tolist()

    def renamed(self, keys: dict[str, str]) -> Config:
        """Config values for these GGUF keys.

        If a key has a value for each layer, the largest is taken.
        """
        found = {name: self.own.get(key) for name, key in keys.items()}
        return {
            name: max(x) if isinstance(x, list) else x
            for name, x in found.items()
            if x not in (None, [])
        }

    def refuse_unimplemented(self) -> None:
        """Refuse the keys that make llama.cpp compute something else, whatever the architecture."""
        for key in (x for x in self._all.values if x.startswith("prism.hadamard.")):
            self._all.refuse(key, "; the weights are stored in a Hadamard basis")
        self.own.forbid("attention.clamp_kqv", "attention.max_alibi_bias", "rope.scaling.alpha")
        if not self.own.get("attention.kv_lora_rank"):  # only latent attention reads it here
            self.own.forbid("rope.scaling.yarn_log_multiplier")
        if "rope_factors_long.weight" not in self.tensors:
            self.own.require(**{"rope.scaling.attn_factor": 1.0})

    def usual(self) -> Config:
        config = self.renamed(KEYS) | {
            "num_hidden_layers": self.layers,
            "vocab_size": self.tensor("token_embd.weight").shape[0],
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": self.has("attn_output.bias"),
            "mlp_bias": self.has("ffn_down.bias"),
            "rope_scaling": self._rope_scaling(),
        }
        config["sliding_window"] = config.get("sliding_window") or None
        # The family's default may differ from llama.cpp's.
        if self.architecture not in WITHOUT_ROPE_BASE:
            config.setdefault("rope_theta", 10000.0)
        slides = self.own.get("attention.sliding_window_pattern")
        if type(slides) is int and slides != WINDOW_PERIODS.get(self.architecture, slides):
            slides = [not slides or (layer + 1) % slides for layer in range(self.layers)]
        if isinstance(slides, list):
            config["layer_types"] = [SLIDING if x else FULL for x in slides]
        return config

    def rotated_share(self, head_dim: int) -> float:
        """The partial rotary factor.

        It includes half a dimension extra, so that rounding down gives the exact count.
        """
        rotated = self.own.size("rope.dimension_count", head_dim)
        return 1.0 if rotated == head_dim else (rotated + 0.5) / head_dim

    @property
    def head_dim(self) -> int:
        usual = self.own.size("embedding_length") // self.own.size("attention.head_count")
        return self.own.size("attention.key_length", usual)

    def _rope_scaling(self) -> Config | None:
        if "rope_factors_long.weight" in self.tensors:
            factors = {
                f"{x}_factor": self.numbers(f"rope_factors_{x}.weight") for x in ("short", "long")
            }
            keys = ROPE_KEYS | {"attention_factor": "rope.scaling.attn_factor"}
            return {"rope_type": "longrope"} | factors | self.renamed(keys)
        # As in llama.cpp, a factor without a type is linear, and has an older name.
        factor = self.own.get("rope.scaling.factor", self.own.get("rope.scale_linear")) or 1
        kind = self.own.get("rope.scaling.type", "none" if factor == 1 else "linear")
        # Llama 3's scaling, as a divisor for each frequency.
        if "rope_freqs.weight" in self.tensors:
            if kind not in ("none", "linear"):
                self.own.refuse("rope.scaling.type", " beside rope_freqs.weight")
            scale = self.own.with_values(factor=factor).number("factor") if kind == "linear" else 1
            divisors = [x * scale for x in self.numbers("rope_freqs.weight")]
            return {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
        if kind == "none":
            return None
        return {"rope_type": kind} | self.renamed(ROPE_KEYS) | {"factor": factor}
