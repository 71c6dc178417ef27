"""The config.json that a GGUF file's metadata stands for."""

import math
from collections.abc import Callable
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


def _llama(file: Described) -> Config:
    kind = "mixtral" if file.own.get("expert_count") else "llama"
    return {"model_type": kind, "partial_rotary_factor": file.rotated_share(file.head_dim)}


def _smollm3(file: Described) -> Config:
    return {"no_rope_layers": file.own.get("attention.rope_pattern")}


def _qwen3(file: Described) -> Config:
    """Qwen3's extra config. A reranker's file keeps only the head's rows for "yes" and "no"."""
    if "cls.output.weight" not in file.tensors:
        return {}
    config = _classifier(file, "Qwen3")
    return config | {"reranks": sorted(config["id2label"].values()) == ["no", "yes"]}


def _qwen3_moe(file: Described) -> Config:
    return {"norm_topk_prob": True}


def _gated_delta(file: Described) -> Config:
    keys, heads = file.own, file.own.size("ssm.time_step_rank")
    recurs = file.each_has("ssm_a")
    return _qwen3_moe(file) | {
        "layer_types": ["linear_attention" if x else FULL for x in recurs],
        "partial_rotary_factor": file.rotated_share(file.head_dim),
        "num_experts": keys.get("expert_count", 0),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "linear_num_key_heads": keys.divisor("ssm.group_count", heads),
        "linear_num_value_heads": heads,
    }


def _gemma(file: Described) -> Config:
    """Gemma's extra config.

    No file stores the attention scale, so it follows llama.cpp: only the 27B models have an unusual
    one.
    """
    keys, is_third = file.own, file.architecture == "gemma3"
    is_27b = file.layers == (62 if is_third else 46)
    width = keys.size("embedding_length") // keys.size("attention.head_count")
    config: Config = {"query_pre_attn_scalar": width if is_27b else file.head_dim}
    if is_third:
        config["rope_local_base_freq"] = keys.get("rope.freq_base_swa")
        if not keys.get("attention.sliding_window"):
            config["sliding_window_pattern"] = 1
    return config


def _gemma4(file: Described) -> Config:
    keys = file.own
    slides = keys.one_each("attention.sliding_window_pattern", file.layers)
    kv_heads, inner = keys.get("attention.head_count_kv"), keys.get("feed_forward_length")
    kv_heads = dict(zip(slides, kv_heads, strict=False)) if isinstance(kv_heads, list) else {}
    divisors = file.numbers("rope_freqs.weight")
    full = {"rope_type": "proportional", "rope_theta": keys.number("rope.freq_base")}
    full["partial_rotary_factor"] = divisors.count(1) / len(divisors)
    has_keys, has_values = file.each_has("attn_k.weight"), file.each_has("attn_v.weight")
    return {
        "head_dim": keys.size("attention.key_length_swa"),
        "global_head_dim": keys.size("attention.key_length"),
        "num_key_value_heads": kv_heads.get(True, keys.get("attention.head_count_kv")),
        "num_global_key_value_heads": kv_heads.get(False),
        "attention_k_eq_v": has_keys != has_values,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers"),
        "intermediate_size": inner[0] if isinstance(inner, list) else inner,
        "use_double_wide_mlp": isinstance(inner, list) and len(set(inner)) > 1,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.tensors.get(
            "per_layer_token_embd.weight", file.tensor("token_embd.weight")
        ).shape[0],
        "enable_moe_block": file.has("ffn_gate_inp.weight"),
        "top_k_experts": keys.get("expert_used_count"),
        "rope_scaling": None,
        "rope_parameters": {
            FULL: full,
            SLIDING: {"rope_theta": keys.get("rope.freq_base_swa", 1e4)},
        },
    }


def _phi3(file: Described) -> Config:
    trained = file.own.get("rope.scaling.original_context_length")
    share = file.rotated_share(file.head_dim)
    return {"partial_rotary_factor": share, "original_max_position_embeddings": trained}


def _olmo(file: Described) -> Config:
    return {"model_type": "olmo3" if file.own.get("attention.sliding_window") else "olmo2"}


def _gpt2(file: Described) -> Config:
    keys = {"n_positions": "context_length", "n_embd": "embedding_length"}
    keys |= {"n_head": "attention.head_count", "layer_norm_epsilon": "attention.layer_norm_epsilon"}
    inner = file.tensor("blk.0.ffn_up.weight").shape[0]
    return file.renamed(keys) | {"n_layer": file.layers, "n_inner": inner}


def _gpt_oss(file: Described) -> Config:
    scaling = file.usual()["rope_scaling"]
    return {"rope_scaling": scaling and {"truncate": False} | scaling}  # older files do not say


def _granite(file: Described) -> Config:
    file_keys, has_experts = file.own, bool(file.own.get("expert_count"))
    keys = {
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
        "mamba_d_conv": "ssm.conv_kernel",
        "mamba_d_state": "ssm.state_size",
        "mamba_n_groups": "ssm.group_count",
        "mamba_n_heads": "ssm.time_step_rank",
    }
    shared = "blk.0.ffn_up_shexp.weight" if has_experts else "blk.0.ffn_up.weight"
    has_shared = shared in file.tensors or not has_experts
    scale = file_keys.get("attention.scale") or file.head_dim**-0.5
    return file.renamed(keys) | {
        "attention_multiplier": scale,
        "layer_types": ["mamba" if x else "attention" for x in file.each_has("ssm_a")],
        "position_embedding_type": "rope"
        if file_keys.flag("rope.scaling.finetuned", True)
        else "nope",
        "num_local_experts": file_keys.get("expert_count", 0),
        "shared_intermediate_size": file.tensor(shared).shape[0] if has_shared else 0,
        "mamba_expand": file_keys.size("ssm.inner_size", 1) // file_keys.size("embedding_length"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
    }


def _lfm2(file: Described) -> Config:
    keys = {"norm_eps": "attention.layer_norm_rms_epsilon", "conv_L_cache": "shortconv.l_cache"}
    keys |= {
        "num_dense_layers": "leading_dense_block_count",
        "routed_scaling_factor": "expert_weights_scale",
    }
    return file.renamed(keys) | {
        "layer_types": ["conv" if x else FULL for x in file.each_has("shortconv.conv.weight")],
        "block_auto_adjust_ff_dim": False,
        "use_expert_bias": file.has("exp_probs_b.bias"),
    }


def _bert(file: Described) -> Config:
    """BERT's extra config.

    The converter has already cut RoBERTa's position table to BERT's form.
    """
    config = file.renamed({"layer_norm_eps": "attention.layer_norm_epsilon"})
    config["type_vocab_size"] = math.prod(file.tensor("token_types.weight").shape[:-1])
    config["max_position_embeddings"] = file.tensor("position_embd.weight").shape[0]
    config["architectures"] = ["BertModel"]
    return config | (_classifier(file, "Bert") if "cls.output.weight" in file.tensors else {})


def _classifier(file: Described, family: str) -> Config:
    count = math.prod(file.tensor("cls.output.weight").shape[:-1])
    labels = file.own.get("classifier.output_labels", [f"LABEL_{i}" for i in range(count)])
    return {
        "id2label": {str(i): label for i, label in enumerate(labels)},
        "architectures": [f"{family}ForSequenceClassification"],
    }


def _usual(file: Described) -> Config:
    return {}


# The model_type of each architecture, and what it needs beyond the usual keys.
ARCHITECTURES: dict[str, tuple[str, Callable[[Described], Config]]] = {
    "llama": ("llama", _llama),
    "smollm3": ("smollm3", _smollm3),
    "nanbeige": ("nanbeige", _usual),
    "qwen2": ("qwen2", _usual),
    "qwen3": ("qwen3", _qwen3),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "qwen3next": ("qwen3_next", _gated_delta),
    "qwen35": ("qwen3_5_text", _gated_delta),
    "qwen35moe": ("qwen3_5_moe_text", _gated_delta),
    "gemma2": ("gemma2", _gemma),
    "gemma3": ("gemma3_text", _gemma),
    "gemma4": ("gemma4_text", _gemma4),
    "phi3": ("phi3", _phi3),
    "olmo2": ("olmo2", _olmo),
    "gpt2": ("gpt2", _gpt2),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "granite": ("granitemoehybrid", _granite),
    "granitemoe": ("granitemoehybrid", _granite),
    "granitehybrid": ("granitemoehybrid", _granite),
    "lfm2": ("lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", _lfm2),
    "bert": ("bert", _bert),
}


def config_of(file: Described) -> Config:
    if file.architecture not in ARCHITECTURES:
        raise ValueError(
            f"{file.name} has the architecture {file.architecture:.100}; supported: "
            f"{', '.join(ARCHITECTURES)}"
        )
    file.refuse_unimplemented()
    model_type, read_extras = ARCHITECTURES[file.architecture]
    return {"model_type": model_type} | file.usual() | read_extras(file)
