"""The extra config of the families that route to their experts as DeepSeek does."""

from .described import FULL, Config, Described

ROUTING = {
    "n_routed_experts": "expert_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
}
# llama.cpp's values for the keys that a file leaves out.
USUAL_ROUTING = {"first_k_dense_replace": 0, "n_shared_experts": 0, "n_group": 1, "topk_group": 1}
INDEXER = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "index_kpool": "attention.indexer.kpool",
    "index_kpool_always_select_tail": "attention.indexer.kpool_select_tail",
}
STREAMS = {
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "swiglu_limit": "swiglu_clamp_exp",
}
INKLING = {
    "unpadded_vocab_size": "vocab_size_unpadded",
    "swa_head_dim": "attention.key_length_swa",
    "conv_kernel_size": "shortconv.l_cache",
    "routed_scaling_factor": "expert_weights_scale",
    "mlp_gate_softcap": "activation.situ_beta",
    "mlp_up_softcap": "activation.situ_linear_beta",
    "n_layers_per_attn_res_block": "attn_res.block_size",
    "d_rel": "attention.relative_length",
    "rel_extent": "attention.relative_extent",
    "qk_l2_clip_threshold": "attention.qk_clip",
    "rel_l2_clip_threshold": "attention.relative_clip",
    "log_scaling_n_floor": "attention.log_scale_floor",
    "log_scaling_alpha": "attention.log_scale_alpha",
    "loop_layer_index_end": "loop.end",
    "loop_num_passes": "loop.count",
    "loop_gate_rank": "loop.gate_rank",
}


def deepseek(file: Described) -> Config:
    config = _routing(file) | _latent(file) | file.renamed(INDEXER)
    if (scaling := file.usual()["rope_scaling"]) and (
        multiplier := file.own.optional_number("rope.scaling.yarn_log_multiplier")
    ):
        weight = round(10 * multiplier, 6)
        config["rope_scaling"] = scaling | {"mscale": weight, "mscale_all_dim": weight}
    return config | {"scoring_func": "sigmoid" if file.has("exp_probs_b.bias") else "softmax"}


def deepseek4(file: Described) -> Config:
    keys = {
        "q_lora_rank": "attention.q_lora_rank",
        "qk_rope_head_dim": "rope.dimension_count",
        "o_groups": "attention.output_group_count",
        "o_lora_rank": "attention.output_lora_rank",
        "compress_rope_theta": "attention.compress_rope_freq_base",
        "num_hash_layers": "hash_layer_count",
    }
    ratios = {"compress_ratios": file.own.sizes("attention.compress_ratios")}
    return _routing(file) | file.renamed(keys | INDEXER | STREAMS) | ratios


def glm4(file: Described) -> Config:
    return _routing(file) | {
        "partial_rotary_factor": file.rotated_share(file.head_dim),
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }


def glm5(file: Described) -> Config:
    owns = file.own.one_each("attention.indexer.types", file.layers, [True] * file.layers)
    config = _routing(file) | _latent(file) | _delta(file) | file.renamed(INDEXER | STREAMS)
    bound = {"gate_lower_bound": file.own.get("kda.gate_lower_bound"), "safe_gate": False}
    return config | {
        "linear_attn_config": config["linear_attn_config"] | bound,
        "indexer_types": ["full" if x else "shared" for x in owns],
    }


def kimi_linear(file: Described) -> Config:
    return _routing(file) | _latent(file) | _delta(file) | {"norm_topk_prob": True}


def minimax(file: Described) -> Config:
    inner = file.own.size("expert_feed_forward_length")
    return {"intermediate_size": inner, "partial_rotary_factor": file.rotated_share(file.head_dim)}


def nemotron(file: Described) -> Config:
    keys = {
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
        "mamba_d_conv": "ssm.conv_kernel",
        "mamba_d_state": "ssm.state_size",
        "mamba_n_groups": "ssm.group_count",
        "mamba_n_heads": "ssm.time_step_rank",
        "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        "moe_latent_size": "moe_latent_size",
    }
    signs = {"M": "ssm_a", "*": "attn_output.weight", "E": "ffn_gate_inp.weight"}
    kinds = {kind: file.each_has(name) for kind, name in signs.items()}
    pattern = (next((x for x in kinds if kinds[x][layer]), "-") for layer in range(file.layers))
    return (_routing(file) | file.renamed(keys)) | {
        "hybrid_override_pattern": "".join(pattern),
        "n_shared_experts": 1,
        "mamba_head_dim": file.own.size("ssm.inner_size") // file.own.size("ssm.time_step_rank"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
    }


def inkling(file: Described) -> Config:
    own, config = file.own, file.renamed(INKLING)
    slides = own.one_each("attention.sliding_window_pattern", file.layers)
    for name, key in (("attention", "head_count"), ("key_value", "head_count_kv")):
        counts = own.get(f"attention.{key}")
        each = counts if isinstance(counts, list) else [counts] * file.layers
        for is_sliding, count in zip(slides, each, strict=False):
            config[f"{'swa_' * bool(is_sliding)}num_{name}_heads"] = count
    return config | {
        "layer_types": ["hybrid_sliding" if x else "hybrid" for x in slides],
        "loop_layer_index_start": own.size("loop.start"),
    }


def _routing(file: Described) -> Config:
    usual = USUAL_ROUTING | {"routed_scaling_factor": 1.0, "norm_topk_prob": False}
    return usual | file.renamed(ROUTING)


def _latent(file: Described) -> Config:
    """Latent attention's sizes. Early files have the heads' own sizes under the plain keys."""
    own, small = file.own, file.own.size("rope.dimension_count", least=0)
    key, value = (
        own.size(f"attention.{x}_length_mla", own.get(f"attention.{x}_length"))
        for x in ("key", "value")
    )
    return {
        "num_key_value_heads": own.size("attention.head_count"),
        "q_lora_rank": own.get("attention.q_lora_rank") or None,
        "kv_lora_rank": own.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": small,
        "qk_nope_head_dim": key - small,
        "v_head_dim": value,
    }


def _delta(file: Described) -> Config:
    keys = {"num_heads": "attention.head_count", "head_dim": "kda.head_dim"}
    return {
        "layer_types": ["linear_attention" if x else FULL for x in file.each_has("ssm_a")],
        "linear_attn_config": file.renamed(keys | {"short_conv_kernel_size": "ssm.conv_kernel"}),
    }
