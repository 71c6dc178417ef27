"""Tiny checkpoints that transformers itself writes. A new family needs only its config here."""

import copy
import re
import shutil

from .checkpoints import AWKWARD, TINY

WINDOW = 7
FULL, SLIDING = "full_attention", "sliding_attention"
BASE = AWKWARD | {"pad_token_id": 0, "bos_token_id": 1}
WINDOWED = BASE | {"num_hidden_layers": 3, "sliding_window": WINDOW}
MIXED = WINDOWED | {"layer_types": [SLIDING, FULL, SLIDING]}
NO_HEAD_DIM = {key: x for key, x in BASE.items() if key != "head_dim"} | {"hidden_size": 88}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA4 = WINDOWED | {
    "model_type": "gemma4_text",
    "layer_types": [SLIDING, SLIDING, FULL],
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 6.0,
}
DELTA = BASE | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 21,
    "linear_value_head_dim": 37,
}
ROUTED = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
DELTA_EXPERTS = DELTA | ROUTED | {"shared_expert_intermediate_size": 33}
MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [2, 2, 2]}
MROPE |= {"rope_theta": 1e7, "partial_rotary_factor": 0.5}
LFM2 = BASE | {"num_hidden_layers": 3, "norm_eps": 1e-3}
# Each is a config.json as its publisher would write it, with no setting at a neutral value.
CONFIGS = {
    "mistral_windowed": BASE | {"model_type": "mistral", "sliding_window": WINDOW},
    "ministral": MIXED | {"model_type": "ministral"},
    "qwen2_windowed": WINDOWED
    | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
    "gemma2": WINDOWED
    | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": 17,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 6.0,
    },
    "gemma3": WINDOWED
    | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 17,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 11,
        "vocab_size_per_layer_input": BASE["vocab_size"],
    },
    "gemma4_experts": GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 21,
    },
    "phi3": NO_HEAD_DIM
    | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 16,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.1 + i / 10 for i in range(8)],
            "long_factor": [1.5 + i for i in range(8)],
        },
    },
    "smollm3": BASE
    | {"model_type": "smollm3", "num_hidden_layers": 3, "no_rope_layer_interval": 2},
    "olmo2": BASE | {"model_type": "olmo2"},
    "olmo3": MIXED | {"model_type": "olmo3", "rope_scaling": YARN},
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 301,
        "n_embd": 100,
        "n_head": 4,
        "n_inner": 77,
        "n_layer": 2,
        "n_positions": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "mixtral": BASE | {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": BASE
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 19,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 21,
    },
    "gpt_oss": WINDOWED
    | {
        "model_type": "gpt_oss",
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
        "rope_scaling": YARN | {"truncate": False},
    },
    "qwen3_5": DELTA | {"model_type": "qwen3_5_text", "rope_parameters": MROPE},
    "qwen3_5_moe": DELTA_EXPERTS | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 2},
    "qwen3_next": DELTA_EXPERTS | {"model_type": "qwen3_next", "mlp_only_layers": [1]},
    "granite_hybrid": BASE
    | {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "mamba_n_heads": 4,
        "mamba_n_groups": 2,
        "mamba_d_state": 19,
        "num_local_experts": 5,
        "shared_intermediate_size": 33,
        "embedding_multiplier": 3,
        "attention_multiplier": 0.15,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "lfm2": LFM2 | {"model_type": "lfm2", "full_attn_idxs": [1], "block_multiple_of": 7},
    "lfm2_moe": LFM2
    | ROUTED
    | {
        "model_type": "lfm2_moe",
        "layer_types": ["conv", "conv", FULL],
        "num_dense_layers": 1,
        "routed_scaling_factor": 1.5,
    },
}

EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
GROUPED = EXPERTS | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
GROUPED |= {"first_k_dense_replace": 1, "n_shared_experts": 2}
LATENT = NO_HEAD_DIM | {"hidden_size": 100, "num_key_value_heads": 4, "kv_lora_rank": 37}
LATENT |= {"q_lora_rank": 41, "qk_nope_head_dim": 19, "qk_rope_head_dim": 10, "v_head_dim": 21}
# With so few heads, many scores tie at zero.
INDEXED = {"index_n_heads": 3, "index_head_dim": 18, "index_topk": 9}
KDA = {"num_heads": 3, "head_dim": 21, "short_conv_kernel_size": 3}
QWEN4 = DELTA | {
    "num_hidden_layers": 4,
    "rope_parameters": MROPE,
    "hc_count": 3,
    "hc_lowrank": 13,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 18,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
NGRAMS = ROUTED | {
    "shared_expert_intermediate_size": 33,
    "num_hidden_layers": 2,
    "ple_layer_ids": [1],
    "ple_embed_dim": 42,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 4,
}
# These have more layers and kinds of cache, so `make test` runs only their main tests.
COSTLY = {
    "dory": BASE
    | {
        "model_type": "dory",
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "sliding_window": WINDOW,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "n_recurrent_loops": 3,
        "initializer_range": 0.7,
        "ngpt_alpha_init": 0.3,
    },
    "hrm_text": BASE
    | {
        "model_type": "hrm_text",
        "num_key_value_heads": 4,
        "num_hidden_layers": 1,
        "L_cycles": 2,
        "H_cycles": 3,
        "embedding_scale": 7.0,
        "prefix_lm": False,
    },
    "inkling2_loop": {key: x for key, x in BASE.items() if key != "intermediate_size"}
    | EXPERTS
    | {
        "model_type": "inkling2_loop_text",
        "num_hidden_layers": 7,
        "layer_types": ["hybrid_sliding", "hybrid"] * 3 + ["hybrid_sliding"],
        "n_layers_per_attn_res_block": 2,
        "loop_config": {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 9},
        "unpadded_vocab_size": 301,
        "swa_num_attention_heads": 3,
        "swa_num_key_value_heads": 1,
        "swa_head_dim": 20,
        "sliding_window_size": WINDOW,
        "d_rel": 5,
        "rel_extent": 11,
        "log_scaling_n_floor": 9,
        "log_scaling_alpha": 0.3,
        "route_scale": 1.7,
        "qk_l2_clip_threshold": 2.5,
        "rel_l2_clip_threshold": 0.3,
        "mlp_gate_softcap": 1.5,
        "mlp_up_softcap": 2.5,
        "final_logit_softcapping": 6.0,
    },
    "deepseek_v3": LATENT
    | GROUPED
    | {"model_type": "deepseek_v3", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe_lite": LATENT | EXPERTS | {"model_type": "glm4_moe_lite", "q_lora_rank": None},
    "glm4_moe": BASE
    | GROUPED
    | {"model_type": "glm4_moe", "use_qk_norm": True, "attention_bias": True},
    "minimax_m2": BASE
    | {"model_type": "minimax_m2", "num_local_experts": 7, "num_experts_per_tok": 3}
    | {"rotary_dim": 12},
    "deepseek_v32": LATENT | GROUPED | INDEXED | {"model_type": "deepseek_v32"},
    "qwen4": QWEN4 | {"model_type": "qwen4_text"},
    "qwen4_moe": QWEN4 | NGRAMS | {"model_type": "qwen4_moe_text"},
    "qwen4_exp": QWEN4 | NGRAMS | {"model_type": "qwen4_exp_text", "output_gate_type": "sigmoid"},
    "nemotron_h": BASE
    | GROUPED
    | {
        "model_type": "nemotron_h",
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M*-ME",
        "layer_norm_epsilon": 1e-3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 13,
        "n_groups": 2,
        "ssm_state_size": 19,
        "n_shared_experts": 1,
        "moe_shared_expert_intermediate_size": 33,
        "moe_latent_size": 45,
    },
    "kimi_linear": LATENT
    | {
        "model_type": "kimi_linear",
        "num_hidden_layers": 3,
        "q_lora_rank": None,
        "linear_attn_config": KDA | {"kda_layers": [1, 3], "full_attn_layers": [2]},
        "num_experts": 7,
        "num_experts_per_token": 3,
        "moe_intermediate_size": 21,
    },
    "glm5_next": LATENT
    | EXPERTS
    | INDEXED
    | {
        "model_type": "glm5_next",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", FULL, FULL, "linear_attention"],
        "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
        "indexer_types": ["full", "full", "shared", "full"],
        "linear_attn_config": KDA | {"gate_lower_bound": -3.0},
        "qk_rope_head_dim": 0,
        "index_topk": 12,
        "index_kpool": 4,
        "hc_mult": 3,
        "swiglu_limit": 1.5,
    },
    "deepseek_v4": {key: x for key, x in WINDOWED.items() if key != "intermediate_size"}
    | EXPERTS
    | INDEXED
    | {
        "model_type": "deepseek_v4",
        "num_key_value_heads": 1,
        "compress_ratios": [0, 4, 128],
        "compress_rate_hca": 8,
        "num_hash_layers": 1,
        "q_lora_rank": 41,
        "qk_rope_head_dim": 6,
        "rope_scaling": YARN,
        "o_groups": 2,
        "o_lora_rank": 17,
        "index_topk": 3,
        "hc_mult": 3,
        "swiglu_limit": 1.5,
    },
}
HYBRIDS = list(CONFIGS)[list(CONFIGS).index("qwen3_5") :]
HAS_WINDOW = [name for name, config in CONFIGS.items() if "sliding_window" in config]
HAS_EXPERTS = ["gemma4_experts", "mixtral", "qwen3_moe", "gpt_oss"]
HAS_STATES = [*HYBRIDS, "inkling2_loop", "qwen4", "qwen4_moe", "qwen4_exp"]
HAS_STATES += ["nemotron_h", "kimi_linear", "glm5_next"]
HAS_ENTRIES = [name for name in COSTLY if name.startswith(("deepseek", "qwen4", "kimi", "glm5"))]
HAS_ENTRIES += ["glm4_moe_lite"]
LOOPS = {"dory": 3, "hrm_text": 3, "inkling2_loop": 3}
CONFIGS |= COSTLY
# transformers cuts or joins these families' matrices in memory, so only its saved files fit here.
TRAINABLE = [name for name in CONFIGS if name not in ("hrm_text", "inkling2_loop")]


def config_of(family, **changes):
    return as_transformers_config(CONFIGS[family] | changes)


def as_transformers_config(values):
    from transformers import AutoConfig

    values = copy.deepcopy(values)
    if values["model_type"] == "glm5_next":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        vision |= {"out_hidden_size": 16, "projection_intermediate_size": 16}
        values = {"model_type": values.pop("model_type"), "text_config": values}
        values["vision_config"] = vision
    return AutoConfig.for_model(**values)


def auto_class(config):
    """GLM-5-Next has only a multimodal class."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if config.model_type == "glm5_next" else AutoModelForCausalLM


def save_family(folder, family, dtype="bfloat16", saving=None, **changes):
    model = auto_class(config := config_of(family, **changes)).from_config(config)
    return save_randomised(model, folder, dtype, **saving or {})


def save_randomised(model, folder, dtype="bfloat16", **saving):
    """transformers starts biases, sinks and norms at values that would hide their absence."""
    import torch

    random = torch.Generator().manual_seed(0)
    for name, tensor in sorted(model.state_dict().items()):
        if name.endswith("tid2eid"):
            chances = torch.rand(len(tensor), model.config.n_routed_experts, generator=random)
            tensor.copy_(chances.topk(tensor.shape[1]).indices)
        if not tensor.is_floating_point() or not tensor.ndim:
            continue
        if name.endswith("A_log"):
            tensor.normal_(-3, 1.5, generator=random)  # some heads remember for hundreds of tokens
        elif name.endswith(("bias", "conv.weight", "conv1d.weight")):
            tensor.normal_(0, 0.5, generator=random)
        elif tensor.ndim == 1:
            kind = model.config.get_text_config().model_type
            is_offset = kind.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4"))
            is_offset &= not re.search("linear_attn.norm.weight|visual|vision_tower", name)
            tensor.normal_(0 if is_offset else 1, 0.2, generator=random)
        else:
            tensor.normal_(0, 0.12, generator=random)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TINY / "ouro" / name, folder / name)
    return folder
