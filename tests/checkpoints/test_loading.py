"""Checkpoints as they are really saved, and as they break."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support.checkpoints import REAL, edit_json, edit_tensors, read_tensors, write_model
from support.driving import answer, greedy, random_tokens, run
from transformers import AutoModelForCausalLM

from samebits import LLM, SamplingParams
from samebits.util import host

PROMPT = random_tokens(20)
INDEX = "model.safetensors.index.json"


def result(folder, **options):
    return answer(run(LLM(folder, **options), PROMPT, greedy()))


def shard(folder):
    """Two shards that both hold every tensor, but zeros for those that are not theirs."""
    tensors = read_tensors(folder)
    owner = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in {*owner.values(), "consolidated.safetensors", "model.safetensors"}:
        save_file(
            {k: x if owner[k] == file else np.zeros_like(x) for k, x in tensors.items()},
            folder / file,
        )
    edit_json(folder / INDEX, weight_map=owner)


def test_each_tensor_comes_only_from_the_file_that_the_index_names(copy, tiny, caplog):
    shard(copy)
    assert result(copy) == result(tiny) and "both shards and model.safetensors" in caplog.text
    assert LLM(copy).fingerprint == LLM(tiny).fingerprint


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / "model.safetensors").unlink(), "lacks the weights file model.safetensors"),
        (lambda x: truncate(x / "model.safetensors", -10), "model.safetensors is truncated"),
        (lambda x: truncate(x / "model.safetensors", 0), "model.safetensors is truncated"),
        (lambda x: (shard(x), (x / "part-1.safetensors").unlink()), "part-1.safetensors"),
        (lambda x: (shard(x), save_file({}, x / "part-1.safetensors")), "part-1.* lacks it"),
        (lambda x: edit_json(x / INDEX, weight_map={"a": "../x"}), "outside the checkpoint"),
        (lambda x: edit_tensors(x, {"lm_head.weight": None}), "lacks the tensor lm_head.weight"),
        (lambda x: edit_tensors(x, {"model.norm.weight": np.ones(99, "f")}), r"norm.weight .*99"),
        (lambda x: edit_tensors(x, {"model.norm.weight": np.ones(100, "b")}), "norm.weight is I8"),
        (lambda x: (x / "config.json").unlink(), "no config.json"),
        (lambda x: truncate(x / "config.json", 30), "config.json is not valid JSON"),
        (lambda x: truncate(x / "tokenizer.json", 30), "tokenizer.json is not a valid"),
        (
            lambda x: edit_json(x / "tokenizer_config.json", added_tokens_decoder=[1]),
            "tokenizer_config.json .*is not a valid",
        ),
        (lambda x: edit_json(x / "tokenizer_config.json", chat_template=3), "chat_template must"),
        (lambda x: edit_json(x / "config.json", drop=["hidden_size"]), "hidden_size .* missing"),
        (lambda x: edit_json(x / "generation_config.json", top_p=3), "generation_config.*top_p"),
    ],
)
def test_damage_is_named(copy, damage, message):
    damage(copy)
    with pytest.raises(ValueError, match=message):
        LLM(copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["BloomForCausalLM"], "model_type": "bloom"},
            "unknown architecture.*BloomForCausalLM",
        ),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "unknown architecture"),
        ({"rope_scaling": {"type": "su", "factor": 2}}, "rope_scaling.type .*su"),
        ({"rope_parameters": {"rope_type": "axial"}}, "axial"),
        ({"rope_parameters": {"mrope_section": [2, 4]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "100"}, "hidden_size"),
    ],
)
def test_settings_that_are_not_implemented_are_refused_by_name(copy, changes, message):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        LLM(copy)


def test_a_tied_head(copy, tiny, caplog):
    embedding = read_tensors(copy)["model.embed_tokens.weight"]
    edit_json(copy / "config.json", tie_word_embeddings=True)
    assert result(copy) == result(tiny) and "but they differ" in caplog.text
    caplog.clear()
    edit_tensors(copy, {"lm_head.weight": embedding})
    stored = result(copy)
    edit_tensors(copy, {"lm_head.weight": None})
    assert result(copy) == stored != result(tiny) and not caplog.text


def test_tensors_with_no_place_are_reported(copy, caplog):
    edit_tensors(copy, {"model.layers.0.self_attn.q_proj.bias": np.ones(96, "f")})
    LLM(copy)
    assert "q_proj.bias" in caplog.text


@pytest.mark.parametrize("changes", [{"dtype": "float32"}, {"torch_dtype": "float16"}, {}])
def test_tensor_headers_decide_the_type(copy, tiny, changes):
    edit_json(copy / "config.json", **changes)
    name = "model.layers.0.self_attn.k_proj.weight"
    edit_tensors(copy, {name: read_tensors(copy)[name].astype(np.float32)})
    assert result(copy) == result(tiny)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_as_editors_save_it(copy, tiny, encoding):
    for path in copy.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert result(copy) == result(tiny) and LLM(copy).fingerprint == LLM(tiny).fingerprint


def test_code_in_a_checkpoint_never_runs(copy, tiny):
    (copy / "modeling.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    edit_json(copy / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert result(copy) == result(tiny) and not (copy / "ran").exists()


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("mistral", {}, [32, 32]),
        ("ministral", {"layer_types": ["full_attention", "sliding_attention"]}, [None, 32]),
        ("mistral", {"layer_types": ["full_attention", "full_attention"]}, [None, None]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, [None, 32]),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 0}, [32, 32]),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 1}, [None, None]),
    ],
)
def test_a_sliding_window_does_not_cap_the_length(tmp_path, family, changes, windows):
    llm = LLM(write_model(tmp_path, family, sliding_window=32, **changes))
    assert [x.mixer.spec.window for x in llm.engine._executor.runner.model.layers] == windows
    assert len(run(llm, PROMPT, greedy(50)).outputs[0].token_ids) == 50


def test_a_window_caps_a_family_that_has_none(tmp_path):
    llm = LLM(write_model(tmp_path, "llama", sliding_window=32))
    assert len(run(llm, PROMPT, greedy(50)).outputs[0].token_ids) == 12


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    output = run(LLM(tmp_path, load_format="dummy"), PROMPT, greedy())
    assert answer(output) == result(tmp_path, load_format="dummy", threads=1)
    assert (
        len(set(output.outputs[0].token_ids)) > 2 and -50 < output.outputs[0].cumulative_logprob < 0
    )
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        LLM(tmp_path, load_format="dummy").generate("text")


def test_weights_larger_than_memory(copy, tiny, monkeypatch):
    edit_json(copy / "config.json", hidden_size=2**20, intermediate_size=2**22)
    with pytest.raises(ValueError, match=r"weights .* need .* GiB"):
        LLM(copy, load_format="dummy")
    monkeypatch.setattr(host, "free_memory", lambda: 1000)
    with pytest.raises(ValueError, match=r"weights .* need .* GiB"):
        LLM(tiny)


def test_generation_config_decides_when_no_parameters_are_given(copy):
    edit_json(copy / "generation_config.json", top_k=0, top_p=1e-6, max_new_tokens=5)
    llm = LLM(copy)
    expected = run(llm, PROMPT, SamplingParams(temperature=0, max_tokens=5))
    assert answer(run(llm, PROMPT, None)) == answer(expected)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_generation_config_sets_penalties(copy, penalty):
    edit_json(copy / "generation_config.json", do_sample=False, **{penalty: -2})
    llm = LLM(copy)
    plain, penalised = (
        answer(run(llm, PROMPT, SamplingParams(temperature=0, **{penalty: x}))) for x in (0, -2)
    )
    assert answer(run(llm, PROMPT, None)) == penalised != plain


def test_without_a_generation_config_its_keys_come_from_config_json(copy):
    edit_json(copy / "config.json", do_sample=False, repetition_penalty=0.2, max_new_tokens=9)
    expected = AutoModelForCausalLM.from_pretrained(copy, dtype=torch.float32).generate(
        torch.tensor([PROMPT])
    )
    assert run(LLM(copy), PROMPT, None).outputs[0].token_ids == expected[0, 20:].tolist()


def test_generation_settings_that_are_not_implemented_are_reported(copy, caplog):
    edit_json(copy / "generation_config.json", num_beams=1, typical_p=1.0, suppress_tokens=[])
    LLM(copy)
    assert not caplog.text
    edit_json(copy / "generation_config.json", num_beams=4, suppress_tokens=[7])
    LLM(copy)
    assert "sets num_beams, suppress_tokens, which is ignored" in caplog.text


def test_a_hub_model_loads_offline_once_it_is_cached(real):
    code = f"import samebits, sys; print(samebits.LLM({REAL!r}).fingerprint, *sys.modules)"
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    fingerprint, *modules = subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True
    ).split()
    assert fingerprint == real.fingerprint
    assert not {"torch", "transformers", "fastapi"} & set(modules)
