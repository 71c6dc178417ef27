"""transformers' name for each of a GGUF file's tensors, without `.weight` or `.bias`."""

WHOLE = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "cls.output": "score",
    "token_embd_norm": "model.embedding_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "blk": "model.layers",
}
# Names within a layer. A name that ends with a dot is a bare parameter, and loses the file's
# suffix.
ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks": "self_attn.sinks.",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _feed_forward(module: str, shared: str = "shared_expert") -> dict[str, str]:
    names = {"ffn_gate_inp": f"{module}.gate", "ffn_gate_inp_shexp": f"{module}.shared_expert_gate"}
    for part in ("gate", "up", "down", "gate_up"):
        names[f"ffn_{part}"] = f"{module}.{part}_proj"
        names[f"ffn_{part}_exps"] = f"{module}.experts.{{expert}}.{part}_proj"
        names[f"ffn_{part}_shexp"] = f"{module}.{shared}.{part}_proj"
    return names


def _recurrent(module: str) -> dict[str, str]:
    parts = {"a": "rates.", "d": "D.", "dt": "dt_bias.", "conv1d": "conv1d", "norm": "norm"}
    return {f"ssm_{x}": f"{module}.{name}" for x, name in (parts | {"out": "out_proj"}).items()}


USUAL = WHOLE | ATTENTION | _feed_forward("mlp")
GEMMA = USUAL | {"ffn_norm": "pre_feedforward_layernorm"}
GEMMA4 = GEMMA | {
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale.",
    "ffn_down_exps.scale": "router.per_expert_scale.",
    **{f"ffn_{x}_exps": f"experts.{{expert}}.{x}_proj" for x in ("gate", "up", "down")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale": "layer_scalar.",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
GATED_DELTA = (USUAL | _recurrent("linear_attn")) | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_ba": "linear_attn.in_proj_ba",
}
GRANITE = (USUAL | _recurrent("mamba")) | {
    "ssm_in": "mamba.in_proj",
    "ffn_gate_inp": "mlp.router",
    **dict.fromkeys(("ffn_gate_up", "ffn_gate_up_shexp"), "shared_mlp.input_linear"),
    **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
}
GPT_OSS = USUAL | {
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias.",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias.",
}
LFM2 = (USUAL | _feed_forward("feed_forward")) | {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "exp_probs_b": "feed_forward.expert_bias.",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
}
GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk": "transformer.h",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
BERT = {
    "token_embd": "bert.embeddings.word_embeddings",
    "position_embd": "bert.embeddings.position_embeddings",
    "token_types": "bert.embeddings.token_type_embeddings",
    "token_embd_norm": "bert.embeddings.LayerNorm",
    "cls": "bert.pooler.dense",
    "cls.output": "classifier",
    "blk": "bert.encoder.layer",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
QWEN4 = GATED_DELTA | {
    "per_layer_token_embd": "ngram_embedding",
    **{
        f"{place}_{part}": f"{module}.{name}"
        for place, module in (
            ("output_hc", "model.hyper_connection_mixer"),
            ("hc_attn", "attn_hyper_connection"),
            ("hc_ffn", "mlp_hyper_connection"),
        )
        for part, name in (
            ("norm", "hc_norm"),
            ("down", "input_mix_weight_down"),
            ("up", "input_mix_weight_up"),
            ("inject", "block_inject_weight"),
        )
    },
    **{f"ple_{x}": f"ple.{x}_proj" for x in ("key", "value")},
    **{f"ple_{x}": f"ple.{x}" for x in ("conv1d", "norm_conv", "norm_key", "norm_query")},
    **{f"indexer.{x}_norm": f"self_attn.indexer.{x}_layernorm" for x in "qk"},
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
}
STREAMS = {
    f"hc_{x}_{part}": f"hc_{x}_{part}." for x in ("attn", "ffn") for part in ("fn", "base", "scale")
}
# DeepSeek 3 and the families that share its parts: latent attention, indexers, and Kimi's rule.
DEEPSEEK = (USUAL | _feed_forward("mlp", "shared_experts") | STREAMS) | {
    "exp_probs_b": "mlp.gate.e_score_correction_bias.",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
    **{f"attn_{x}_a_norm": f"self_attn.{x}_a_layernorm" for x in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer_compressor_ape": "self_attn.indexer.index_kpool_compress_ape.",
    "indexer_compressor_gate": "self_attn.indexer.index_kpool_compress_gate.",
    **_recurrent("self_attn"),
    **{f"ssm_{x}": f"self_attn.{x}_proj" for x in ("f_a", "f_b", "g_a", "g_b")},
    **{f"ssm_conv1d_{x}": f"self_attn.{x}_conv1d" for x in "qkv"},
    "ssm_beta": "self_attn.b_proj",
    "ssm_norm": "self_attn.o_norm",
}
DEEPSEEK4 = (WHOLE | _feed_forward("ffn", "shared_experts") | STREAMS) | {
    **{f"output_hc_{x}": f"model.hc_head_{x}." for x in ("fn", "base", "scale")},
    "attn_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "exp_probs_b": "ffn.gate.bias.",
    "ffn_gate_tid2eid": "ffn.gate.tid2eid.",
    "attn_sinks": "attn.attn_sink.",
    **{f"attn_{x}": f"attn.w{x}" for x in ("q_a", "q_b", "kv")},
    **{f"attn_{x}_a_norm": f"attn.{x}_norm" for x in ("q", "kv")},
    **{f"attn_output_{x}": f"attn.wo_{x}" for x in "ab"},
    "indexer.proj": "attn.indexer.weights_proj",
    "indexer.attn_q_b": "attn.indexer.wq_b",
    **{
        f"{owner}_compressor_{part}": f"{module}.compressor.{name}"
        for owner, module in (("attn", "attn"), ("indexer", "attn.indexer"))
        for part, name in (("ape", "ape."), ("norm", "norm"), ("gate", "wgate"), ("kv", "wkv"))
    },
}
NEMOTRON = (WHOLE | _feed_forward("mixer", "shared_experts") | _recurrent("mixer")) | {
    "output_norm": "model.norm_f",
    "attn_norm": "norm",
    **{f"attn_{x}": f"mixer.{x[0]}_proj" for x in ("q", "k", "v", "output")},
    "ssm_in": "mixer.in_proj",
    "exp_probs_b": "mixer.gate.e_score_correction_bias.",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
INKLING = WHOLE | {
    "token_embd_norm": "model.embed_norm",
    "output_res_query": "model.attn_res.output_query.",
    **{x: f"{x}." for x in ("attn_res_query", "ffn_res_query", "loop_msg_query")},
    "attn_norm": "attn_norm",
    **{f"attn_{x}_inp_norm": f"{x}_input_norm" for x in "qkv"},
    "attn_q": "attn.wq_du",
    "attn_k": "attn.wk_dv",
    "attn_v": "attn.wv_dv",
    "attn_rel": "attn.wr_du",
    "attn_output": "attn.wo_ud",
    "attn_gate": "attn.gate_attn",
    "attn_sink_proj": "attn.attn_sink_proj",
    "attn_rel_bias": "attn.rel_logits_proj.proj.",
    **{f"attn_{x}_clip": f"attn.{x}_l2_clip.scale." for x in ("q", "rel")},
    **{f"attn_{x}_conv": f"attn.{x}_sconv" for x in "kv"},
    **{f"attn_{x}_conv_static": f"attn.{x}_sconv.static_w." for x in "kv"},
    **{f"attn_{x}_conv_proj": f"attn.{x}_sconv.weight_proj." for x in "kv"},
    "attn_post_conv": "attn_sconv",
    "ffn_norm": "mlp_norm",
    "ffn_post_conv": "mlp_sconv",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b": "mlp.gate.bias.",
    "ffn_gate_up_exps": "mlp.experts.{expert}.w13_weight",
    "ffn_down_exps": "mlp.experts.{expert}.w2_weight",
    **{
        f"loop_{gate}_ctrl_{part}": f"controllers.{name}.{part}_weight."
        for gate, name in (("q", "attn"), ("k", "k"), ("v", "v"), ("ffn", "mlp"))
        for part in ("down", "forget", "gain")
    },
}
# The parts of a draft head besides its layer, under Qwen's names for every family.
HEAD = {
    "nextn.eh_proj.weight": "fc",
    "nextn.enorm.weight": "pre_fc_norm_embedding",
    "nextn.hnorm.weight": "pre_fc_norm_hidden",
    "nextn.shared_head_norm.weight": "norm",
    "nextn.hc_head_norm.weight": "hyper_connection_mixer.hc_norm",
    "nextn.hc_head_down.weight": "hyper_connection_mixer.input_mix_weight_down",
    "nextn.hc_head_up.weight": "hyper_connection_mixer.input_mix_weight_up",
}
BY_MODEL_TYPE = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "kimi_linear"), DEEPSEEK),
    **dict.fromkeys(("glm4_moe", "glm5_next"), DEEPSEEK),
    "deepseek_v4": DEEPSEEK4,
    "minimax_m2": USUAL | {"exp_probs_b": "mlp.e_score_correction_bias."},
    "nemotron_h": NEMOTRON,
    "inkling2_loop_text": INKLING,
    "hrm_text": USUAL | {"attn_gate": "self_attn.gate_proj", "hrm.z_l_init": "model.z_L_init"},
    "qwen4_exp_text": QWEN4,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gemma4_text": GEMMA4,
    "phi3": USUAL | {"ffn_up": "mlp.gate_up_proj"},
    "qwen3_next": GATED_DELTA,
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": GATED_DELTA,
    "granitemoehybrid": GRANITE,
    "gpt_oss": GPT_OSS,
    "lfm2": LFM2,
    "lfm2_moe": LFM2,
    "gpt2": GPT2,
    "bert": BERT,
}


def usual_name(model_type: str, name: str, layer: int | None) -> str | None:
    """transformers' name for a GGUF tensor, or None. An expert's name has `{expert}` in it."""
    names = BY_MODEL_TYPE.get(model_type, USUAL)
    module, _, suffix = name.rpartition(".")
    if name in names:
        found = names[name]
    elif module in names and suffix in ("weight", "bias"):
        found = names[module] if names[module].endswith(".") else f"{names[module]}.{suffix}"
    else:
        return None
    found = found.removesuffix(".")
    return found if layer is None else f"{names['blk']}.{layer}.{found}"


def head_name(model_type: str, name: str) -> str:
    """The name for a tensor of the block that follows the model's layers."""
    if name in HEAD:
        return f"mtp.{HEAD[name]}.weight"
    return f"mtp.layers.0.{usual_name(model_type, name, None) or name}"
