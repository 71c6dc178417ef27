"""The families that transformers writes, in each layout that their checkpoints come in."""

import json
import logging

import numpy as np
import pytest
import transformers
from support.checkpoints import edit_json, edit_tensors, read_tensors, rename_tensors
from support.driving import answer, greedy, random_tokens, run
from support.families import (
    CONFIGS,
    FULL,
    HAS_EXPERTS,
    HAS_STATES,
    SLIDING,
    WINDOW,
    YARN,
    config_of,
    save_family,
    save_randomised,
)
from support.reference import assert_like_transformers, error_against_transformers

from samebits import LLM

PROMPT = random_tokens(30)
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def bits_of(folder, **options):
    with LLM(folder, **options) as llm:
        return answer(run(llm, PROMPT, greedy(prompt_logprobs=0)))


@pytest.mark.main
@pytest.mark.parametrize("family", CONFIGS)
def test_against_transformers(folders, family, caplog):
    assert_like_transformers(folders[family], length=400 if family in HAS_STATES else 30 * WINDOW)
    assert "no place" not in caplog.text


@pytest.mark.parametrize("family", CONFIGS)
def test_a_publishers_config_means_what_the_one_that_transformers_saves_does(
    folders, family, tmp_path
):
    """It has the older layouts of RoPE and of layer types, and leaves the defaults out."""
    (tmp_path / "model.safetensors").symlink_to(folders[family] / "model.safetensors")
    edit_json(tmp_path / "config.json", **CONFIGS[family])
    if family == "glm5_next":
        edit_json(tmp_path / "config.json", vision_config={"depth": 1})
    (tmp_path / "tokenizer.json").symlink_to(folders[family] / "tokenizer.json")
    assert bits_of(tmp_path) == bits_of(folders[family])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"attention_bias": True, "attn_logit_softcapping": None, "dtype": "float16"}),
        ("gemma3", {"final_logit_softcapping": 5.0, "tie_word_embeddings": False}),
        ("gemma4", {"num_kv_shared_layers": 0, "attention_bias": True}),
        ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 4}),
        ("gemma4_experts", {"hidden_size_per_layer_input": 32, "dtype": "float32"}),
        ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": 9}),
        ("smollm3", {"no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": 9}),
        ("olmo2", {"attention_bias": True, "tie_word_embeddings": True}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": None, "dtype": "float32"}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
        ("mixtral", {"sliding_window": 9, "num_experts_per_tok": 5, "dtype": "float16"}),
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 3, "mlp_only_layers": []}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 2, "num_experts_per_tok": 1}),
        ("gpt_oss", {"swiglu_alpha": 1.1, "attention_bias": False, "dtype": "float32"}),
        ("qwen3_5", {"attention_bias": True, "linear_conv_kernel_dim": 2, "dtype": "float32"}),
        ("qwen3_next", {"norm_topk_prob": False, "linear_num_key_heads": 6, "rope_scaling": YARN}),
        ("granite_hybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("granite_hybrid", {"mamba_proj_bias": True, "time_step_limit": [0.5, 0.9]}),
        ("granite_hybrid", {"mamba_conv_bias": False, "mamba_n_groups": 1, "mamba_expand": 1}),
        ("granite_hybrid", {"layer_types": ["attention"] * 3}),
        ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False, "conv_L_cache": 5}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
    ],
    ids=str,
)
def test_other_settings(tmp_path, family, changes):
    assert_like_transformers(save_family(tmp_path, family, **changes))


def test_longrope_goes_by_max_model_len_and_not_by_the_sequence(folders, caplog):
    short = LLM(folders["phi3"], max_model_len=16, kv_cache_dtype="float32")
    assert "LongRoPE" not in caplog.text
    assert error_against_transformers(folders["phi3"], short, PROMPT[:9], 6) < 1e-3
    long = LLM(folders["phi3"], max_model_len=17, kv_cache_dtype="float32")
    assert "LongRoPE uses its long factors" in caplog.text
    assert answer(run(long, PROMPT[:9], greedy(6))) != answer(run(short, PROMPT[:9], greedy(6)))
    assert long.fingerprint != short.fingerprint


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_next", "lfm2_moe"])
def test_experts_may_be_stored_apart_or_stacked(folders, family, tmp_path):
    save_family(tmp_path, family, saving={"save_original_format": False, "max_shard_size": "90KB"})
    assert any(name.endswith("experts.gate_up_proj") for name in read_tensors(tmp_path))
    assert any(".experts.4." in name for name in read_tensors(folders[family]))
    assert bits_of(tmp_path) == bits_of(folders[family])
    assert LLM(tmp_path).fingerprint == LLM(folders[family]).fingerprint


@pytest.mark.parametrize("family", HAS_EXPERTS)
@pytest.mark.parametrize("bits", [8, 4])
def test_experts_are_quantised_and_routers_are_not(folders, family, bits):
    layer = LLM(
        folders[family], quantization=f"int{bits}"
    ).engine.parts.executor.runner.model.layers[0]
    experts = getattr(layer, "experts", layer.mlp)
    assert experts.router.spec.bits is None
    assert experts.mixture.up.spec.bits == experts.mixture.down.spec.bits == bits


@pytest.mark.parametrize("released_names", [True, False])
@pytest.mark.parametrize(
    ("family", "kind", "vision"),
    [
        ("gemma3", "gemma3", VISION | {"image_size": 32, "patch_size": 2}),
        ("gemma4", "gemma4", VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    ],
    ids=["gemma3", "gemma4"],
)
def test_a_multimodal_checkpoint_loads_for_text(
    tmp_path, caplog, family, kind, vision, released_names
):
    config = transformers.AutoConfig.for_model(
        kind, text_config=config_of(family).to_dict(), vision_config=vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    save_randomised(model, tmp_path, save_original_format=released_names)
    assert any("vision_tower" in name for name in read_tensors(tmp_path))
    with caplog.at_level(logging.WARNING, "samebits"):
        assert_like_transformers(tmp_path)
    assert caplog.text.count("loaded for text only") == 1 and "no place" not in caplog.text
    for overrides in ({"sliding_window": 3}, {"text_config": {"sliding_window": 3}}):
        assert bits_of(tmp_path, hf_overrides=overrides) != bits_of(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_in_its_released_layout(tmp_path, caplog, family):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, text_config=config_of(family).to_dict(), vision_config=vision
    )
    save_randomised(transformers.AutoModelForImageTextToText.from_config(config), tmp_path)
    edit_tensors(tmp_path, {"mtp.fc.weight": np.ones((2, 2), np.float32)})
    assert "model.language_model.norm.weight" in read_tensors(tmp_path)
    assert_like_transformers(tmp_path)
    assert "no place" not in caplog.text


def test_gemma_4_unified(tmp_path):
    left_out = ("model_type", "hidden_size_per_layer_input", "vocab_size_per_layer_input")
    text = {key: x for key, x in CONFIGS["gemma4"].items() if key not in left_out}
    config = transformers.AutoConfig.for_model("gemma4_unified", text_config=text)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    assert_like_transformers(save_randomised(model, tmp_path))


def test_phi_4_multimodal_is_its_base_layers(folders, tmp_path, caplog):
    save_family(tmp_path, "phi3")
    rename_tensors(tmp_path, lambda name: name.replace("_proj.", "_proj.base_layer."))
    adapter = "model.layers.0.mlp.down_proj.lora_A.vision.weight"
    edit_tensors(tmp_path, {adapter: np.ones((2, 77), np.float32)})
    own = {"model_type": "phi4mm", "architectures": ["Phi4MMForCausalLM"], "vision_lora": {"r": 2}}
    edit_json(tmp_path / "config.json", **own, embd_layer={"embedding_cls": "image_audio"})
    assert bits_of(tmp_path) == bits_of(folders["phi3"])
    assert "loaded for text only" in caplog.text and "no place" not in caplog.text


def test_gemma_4_may_hold_projections_that_its_sharing_layers_never_run(folders, tmp_path, caplog):
    save_family(tmp_path, "gemma4")
    edit_tensors(tmp_path, {"model.layers.4.self_attn.k_proj.weight": np.ones((80, 100), "f")})
    assert bits_of(tmp_path) == bits_of(folders["gemma4"]) and "no place" not in caplog.text


def test_layers_that_share_keys_and_values_skip_a_prompts_unread_rows(folders):
    runner = (llm := LLM(folders["gemma4"], max_num_batched_tokens=20)).engine.parts.executor.runner
    coda, rows = runner._coda, []
    runner._coda = lambda batch, *state: rows.append(batch.rows) or coda(batch, *state)
    run(llm, PROMPT, greedy(1)), run(llm, PROMPT, greedy(1, prompt_logprobs=0))
    assert rows == [1, 1, 20, 10]


def test_an_override_of_rope_reaches_full_attention_alone(folders, tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0}
    expected = bits_of(save_family(tmp_path, "gemma3", rope_scaling=scaling))
    assert bits_of(folders["gemma3"], hf_overrides={"rope_scaling": scaling}) == expected
    assert bits_of(folders["gemma3"]) != expected


@pytest.mark.full
@pytest.mark.slow
def test_gpt2_on_its_released_weights(caplog):
    text = "Alan Turing theorized that computers would one day become " * 12
    with LLM("openai-community/gpt2", kv_cache_dtype="float32") as llm:
        assert error_against_transformers("openai-community/gpt2", llm, text, 20) < 1e-3
        [output] = llm.generate("The Eiffel Tower is in the city of", greedy(1), use_tqdm=False)
    assert output.outputs[0].text == " Paris" and "no place" not in caplog.text


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("gemma2", "hidden_activation", "mish"),
        ("gemma2", "layer_types", [FULL, "chunked_attention", SLIDING]),
        ("gemma2", "layer_types", [FULL]),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 4),
        ("gemma4", "per_layer_config", {"1": {"intermediate_size": 9}}),
        ("gemma4", "per_layer_config", {"one": {}}),
        ("gemma4", "vocab_size_per_layer_input", 9),
        ("gemma2", "per_layer_config", {"1": {"sliding_window": 9}}),
        ("phi3", "lm_head_bias", True),
        ("olmo2", "clip_qkv", 8.0),
        ("smollm3", "no_rope_layers", [1]),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "activation_function", "mish"),
        ("mixtral", "num_experts_per_tok", 6),
        ("qwen3_moe", "mlp_only_layers", 1),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "linear_num_key_heads", 4),
        ("qwen3_5", "layer_types", [FULL, SLIDING, FULL]),
        ("qwen3_5_moe", "hidden_act", "gelu_new"),
        ("granite_hybrid", "layer_types", ["mamba"] * 3),
        ("granite_hybrid", "position_embedding_type", "alibi"),
        ("granite_hybrid", "mamba_d_head", 7),
        ("granite_hybrid", "time_step_limit", [1, "x"]),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, name, value):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[family] | {name: value}))
    with pytest.raises(ValueError, match=f"{name} in config.json"):
        LLM(tmp_path)
