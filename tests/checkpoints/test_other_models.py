"""A checkpoint that would load as another model than it is gets an error instead."""

import gguf
import numpy as np
import pytest
from support.checkpoints import edit_json, edit_tensors, read_tensors
from support.driving import answer, chosen_logprobs, greedy, random_tokens, run
from support.families import BASE, CONFIGS, save_randomised
from support.gguf_files import converted, rewrite, save_original
from support.reference import assert_like_transformers
from transformers import AutoConfig, AutoModelForCausalLM

from samebits import LLM

PROMPT = [token % 48 for token in random_tokens(40)]
ROW = np.ones(100, np.float32)
MULTIPLIERS = {
    key: x
    for key, x in CONFIGS["granite_hybrid"].items()
    if key.endswith(("multiplier", "scaling"))
}


def scores(model, **options):
    llm = LLM(model, kv_cache_dtype="float32", **options)
    return np.array(
        chosen_logprobs(run(llm, PROMPT, greedy(1, prompt_logprobs=0)).prompt_logprobs, PROMPT)
    )


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.2.input_layernorm.weight",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused(copy, name):
    edit_tensors(copy, {name: ROW})
    with pytest.raises(ValueError, match=f"probably another architecture: {name}"):
        LLM(copy)


def test_tensors_of_harmless_kinds_are_passed_over(llm, copy):
    names = ["mtp.fc.weight", "v_head.summary.weight", "model.layers.2.eh_proj.weight"]
    edit_tensors(copy, dict.fromkeys([*names, "model.layers.0.self_attn.rotary_emb.inv_freq"], ROW))
    edit_json(copy / "config.json", num_nextn_predict_layers=1)
    assert answer(run(LLM(copy), PROMPT, greedy())) == answer(run(llm, PROMPT, greedy()))


def test_the_user_may_ask_for_fewer_layers(tiny):
    assert (scores(tiny, hf_overrides={"num_hidden_layers": 1}) != scores(tiny)).any()


def test_an_unknown_class_with_its_own_code_is_refused(llm, copy):
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.FancyForCausalLM"}
    edit_json(copy / "config.json", architectures=["FancyForCausalLM"], auto_map=code)
    with pytest.raises(ValueError, match=r"auto_map .* FancyForCausalLM.* hf_overrides"):
        LLM(copy)
    vouched = LLM(copy, hf_overrides={"architectures": ["LlamaForCausalLM"]})
    edit_json(copy / "config.json", auto_map={"AutoModel": "org/repo--own.LlamaModel"})
    for same in (vouched, LLM(copy)):
        assert answer(run(same, PROMPT, greedy())) == answer(run(llm, PROMPT, greedy()))


def test_nvidias_own_file_of_quantisation_is_read_before_any_weights(copy):
    (copy / "model.safetensors").unlink()
    edit_json(copy / "hf_quant_config.json", quantization={"quant_algo": "NVFP4_AWQ"})
    with pytest.raises(ValueError, match=r'quant_algo in hf_quant_config\.json is "NVFP4_AWQ"'):
        LLM(copy)


@pytest.mark.parametrize("kind", ["granite", "granitemoe", "granitemoeshared"])
def test_granites_other_classes(kind, tmp_path):
    sizes = {key: x for key, x in BASE.items() if key != "head_dim"} | {"hidden_size": 96}
    sizes |= (
        {"num_local_experts": 5, "num_experts_per_tok": 2} if "moe" in kind else {"mlp_bias": True}
    )
    sizes |= {"shared_intermediate_size": 33} if "shared" in kind else {}
    config = AutoConfig.for_model(kind, **sizes, **MULTIPLIERS)
    assert_like_transformers(save_randomised(AutoModelForCausalLM.from_config(config), tmp_path))


SCALING = "qwen3.rope.scaling."


@pytest.mark.parametrize(
    "metadata",
    [
        {"qwen3.rope.scale_linear": 4.0},
        {f"{SCALING}factor": 4.0},
        {f"{SCALING}type": "linear", "qwen3.rope.scale_linear": 4.0},
    ],
)
def test_linear_scaling_in_its_older_spellings(metadata, tmp_path):
    original, plain = save_original(tmp_path / "original", "qwen3"), converted("qwen3", tmp_path)
    expected = scores(original, hf_overrides={"rope_scaling": {"type": "linear", "factor": 4.0}})
    assert (scores(rewrite(plain, tmp_path / "old.gguf", metadata=metadata)) == expected).all()
    turned_off = rewrite(
        plain, tmp_path / "off.gguf", metadata=metadata | {f"{SCALING}type": "none"}
    )
    assert (scores(turned_off) == scores(original)).all() and (scores(original) != expected).any()


@pytest.mark.parametrize(
    ("name", "key", "setting"),
    [
        ("mixtral", "llama.rope.freq_base", {"rope_theta": 1e4}),
        ("granite_dense", "granite.attention.scale", {"attention_multiplier": 8**-0.5}),
    ],
)
def test_an_absent_key_has_llama_cpps_default(name, key, setting, tmp_path):
    path = rewrite(converted(name, tmp_path), tmp_path / "without.gguf", metadata={key: None})
    assert (
        scores(path) == scores(save_original(tmp_path / "original", name), hf_overrides=setting)
    ).all()


@pytest.mark.parametrize(
    "key", ["prism.hadamard.version", "qwen3.attention.clamp_kqv", f"{SCALING}attn_factor"]
)
def test_a_key_that_changes_the_computation_is_refused(key, tmp_path):
    with pytest.raises(ValueError, match=f"{key} in .* is 2, which is not implemented"):
        LLM(rewrite(converted("qwen3", tmp_path), tmp_path / "other.gguf", metadata={key: 2}))


def test_a_bias_that_would_be_dropped_is_refused(tmp_path):
    path = converted("llama", tmp_path)
    assert "blk.0.attn_q.bias" in {tensor.name for tensor in gguf.GGUFReader(path).tensors}
    with pytest.raises(ValueError, match=r"no place for.*k_proj\.bias"):
        LLM(rewrite(path, tmp_path / "some.gguf", without=lambda name: "attn_output.bias" in name))


def test_a_folder_with_a_whole_file_and_shards_is_refused_until_one_is_named(llm, copy):
    tensors = read_tensors(copy)
    (copy / "model.safetensors").rename(copy / "shard.safetensors")
    edit_json(
        copy / "model.safetensors.index.json",
        weight_map=dict.fromkeys(tensors, "shard.safetensors"),
    )
    edit_tensors(copy, {"model.norm.weight": ROW})
    with pytest.raises(ValueError, match=r"has both model\.safetensors and shards"):
        LLM(copy)
    shards, whole = (
        answer(run(LLM(copy, hf_overrides={"transformers_weights": name}), PROMPT, greedy()))
        for name in ("model.safetensors.index.json", "model.safetensors")
    )
    assert shards == answer(run(llm, PROMPT, greedy())) != whole
