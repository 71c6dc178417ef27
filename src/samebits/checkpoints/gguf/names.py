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


def _feed_forward(module: str) -> dict[str, str]:
    names = {"ffn_gate_inp": f"{module}.gate", "ffn_gate_inp_shexp": f"{module}.shared_expert_gate"}
    for part in ("gate", "up", "down", "gate_up"):
        names[f"ffn_{part}"] = f"{module}.{part}_proj"
        names[f"ffn_{part}_exps"] = f"{module}.experts.{{expert}}.{part}_proj"
        names[f"ffn_{part}_shexp"] = f"{module}.shared_expert.{part}_proj"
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
BY_MODEL_TYPE = {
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
