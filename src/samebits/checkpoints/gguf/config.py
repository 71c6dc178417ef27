"""The config.json that a GGUF file's metadata stands for."""

import math
from collections.abc import Callable

from . import expert_configs
from .described import FULL, SLIDING, Config, Described

NGRAMS = "per_layer_token_embd.weight"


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


def _qwen4(file: Described) -> Config:
    keys = {
        "hc_count": "hyper_connection.count",
        "hc_lowrank": "hyper_connection.low_rank",
        "indexer_n_heads": "attention.indexer.head_count",
        "indexer_head_dim": "attention.indexer.key_length",
        "indexer_budget": "attention.indexer.top_k",
        "ngram_size": "ple.ngram_size",
        "heads_per_ngram": "ple.heads_per_ngram",
        "ple_conv_kernel_size": "ple.conv_kernel",
        "ple_eos_token_id": "ple.eos_token_id",
    }
    config = _gated_delta(file) | file.renamed(keys) | {"output_gate_type": "sigmoid"}
    # Some files have only zeros there. Every released model has pools of 4.
    config["indexer_compress_ratio"] = max([0, *file.own.sizes("attention.compress_ratios")]) or 4
    if not (layers := file.own.sizes("ple.layers")):
        return config
    primes, (rows, width) = file.own.sizes("ple.head_vocab_sizes"), file.tensor(NGRAMS).shape
    return config | {
        "ple_layer_ids": [layer + 1 for layer in layers],
        "ple_embed_dim": len(primes) * width,
        "ngram_vocab_size_base": min(primes, default=None),
        "make_ngram_vocab_size_divisible_by": rows,
        "ngram_hashing": {
            "layer_multipliers": file.own.sizes("ple.layer_multipliers"),
            "ngram_heads_vocab_sizes": primes,
            "ngram_heads_offsets": file.own.sizes("ple.head_offsets"),
        },
    }


def _hrm(file: Described) -> Config:
    keys = {"num_layers_per_stack": "hrm.layers_per_stack", "embedding_scale": "embedding_scale"}
    keys |= {"H_cycles": "hrm.h_cycles", "L_cycles": "hrm.l_cycles"}
    return file.renamed(keys) | {"prefix_lm": file.own.flag("hrm.prefix_lm")}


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
    "qwen3vl": ("qwen3_vl", _usual),
    "qwen3vlmoe": ("qwen3_vl_moe", _usual),
    "qwen4exp": ("qwen4_exp_text", _qwen4),
    "hrm_text": ("hrm_text", _hrm),
    "inkling2": ("inkling2_loop_text", expert_configs.inkling),
    "inkling2_loop": ("inkling2_loop_text", expert_configs.inkling),
    "deepseek2": ("deepseek_v3", expert_configs.deepseek),
    "deepseek32": ("deepseek_v32", expert_configs.deepseek),
    "deepseek4": ("deepseek_v4", expert_configs.deepseek4),
    "glm4moe": ("glm4_moe", expert_configs.glm4),
    "glm5-next": ("glm5_next", expert_configs.glm5),
    "kimi-linear": ("kimi_linear", expert_configs.kimi_linear),
    "minimax-m2": ("minimax_m2", expert_configs.minimax),
    "nemotron_h": ("nemotron_h", expert_configs.nemotron),
    "nemotron_h_moe": ("nemotron_h", expert_configs.nemotron),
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
