"""Tiny checkpoints that transformers itself writes. A new family needs only its config here."""

import copy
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
HYBRIDS = list(CONFIGS)[list(CONFIGS).index("qwen3_5") :]
HAS_WINDOW = [name for name, config in CONFIGS.items() if "sliding_window" in config]
HAS_EXPERTS = ["gemma4_experts", "mixtral", "qwen3_moe", "gpt_oss"]


def config_of(family, **changes):
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(CONFIGS[family] | changes))


def save_family(folder, family, dtype="bfloat16", saving=None, **changes):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(config_of(family, **changes))
    return save_randomised(model, folder, dtype, **saving or {})


def save_randomised(model, folder, dtype="bfloat16", **saving):
    """transformers starts biases, sinks and norms at values that would hide their absence."""
    import torch

    random = torch.Generator().manual_seed(0)
    for name, tensor in sorted(model.state_dict().items()):
        if not tensor.is_floating_point() or not tensor.ndim:
            continue
        if name.endswith("A_log"):
            tensor.normal_(-3, 1.5, generator=random)  # some heads remember for hundreds of tokens
        elif name.endswith(("bias", "conv.weight", "conv1d.weight")):
            tensor.normal_(0, 0.5, generator=random)
        elif tensor.ndim == 1:
            kind = model.config.get_text_config().model_type
            is_offset = kind.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
            is_offset &= not name.endswith("linear_attn.norm.weight") and "visual" not in name
            tensor.normal_(0 if is_offset else 1, 0.2, generator=random)
        else:
            tensor.normal_(0, 0.12, generator=random)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TINY / "ouro" / name, folder / name)
    return folder
