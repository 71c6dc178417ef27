"""The options that change what is taken from a checkpoint."""

import shutil

import numpy as np
import pytest
import torch
from support.checkpoints import edit_json, edit_tensors, write_model
from support.driving import answer, greedy, random_tokens, run
from support.serving import HI, Server
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits import LLM, SamplingParams
from samebits.config import EngineConfig
from samebits.loading.model import find_checkpoint, pinned

PROMPT = random_tokens(20)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def result(folder, **options):
    return answer(run(LLM(folder, **options), PROMPT, greedy()))


@pytest.fixture
def words(tiny, tmp_path):
    """A folder with only a tokenizer, which has a token and a template of its own."""
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(["hi"])
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(tmp_path / "words")
    return tmp_path / "words"


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [("float32", "bfloat16"), ("float32", "half"), ("float16", "bfloat16"), ("float16", "float")],
)
def test_dtype_gives_the_weights_that_transformers_would_save(tmp_path, stored, dtype):
    folder, saved = write_model(tmp_path / "stored", dtype=stored), tmp_path / "saved"
    AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).save_pretrained(saved)
    shutil.copytree(folder, saved, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True)
    (saved / "generation_config.json").unlink()
    assert LLM(folder, dtype=dtype).fingerprint == LLM(saved).fingerprint != LLM(folder).fingerprint
    assert result(folder, dtype=dtype) == result(saved)


def test_weights_that_a_dtype_cannot_hold_are_refused(copy):
    edit_tensors(copy, {"model.norm.weight": np.full(100, 1e5, "f")})
    with pytest.raises(ValueError, match=r"model\.norm\.weight .* too large for dtype float16"):
        LLM(copy, dtype="float16")


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        ({}, {"rms_norm_eps": 0.1}, {"rms_norm_eps": 0.1}),
        ({"rope_parameters": {"rope_theta": 50}}, {"rope_theta": 70}, {"rope_theta": 70}),
        ({"rope_scaling": YARN}, {"rope_theta": 70}, {"rope_theta": 70, "rope_scaling": YARN}),
        ({"rope_scaling": LINEAR}, {"rope_parameters": YARN}, {"rope_scaling": YARN}),
        ({"rope_parameters": LINEAR}, {"rope_scaling": None}, {}),
        (
            {"rope_parameters": {"rope_theta": 50}},
            {"rope_parameters": YARN},
            {"rope_theta": 50, "rope_scaling": YARN},
        ),
    ],
)
def test_hf_overrides_act_as_an_edit_of_config_json(tmp_path, stored, overrides, expected):
    folder = write_model(tmp_path / "stored", **stored)
    edited = write_model(tmp_path / "edited", **expected)
    assert result(folder, hf_overrides=overrides) == result(edited) != result(folder)


def test_tokenizer_gives_the_tokens_and_the_template(llm, copy, words):
    expected = AutoTokenizer.from_pretrained(words).apply_chat_template(HI)["input_ids"]
    (copy / "tokenizer.json").unlink()
    draft = {"model": copy, "num_speculative_tokens": 2}
    other = LLM(copy, tokenizer=words, speculative_config=draft)
    assert other.chat(HI, greedy(1), use_tqdm=False)[0].prompt_token_ids == expected == [261, 5]
    assert other.fingerprint != llm.fingerprint


def test_generation_config_chooses_the_defaults_and_keeps_the_end_tokens(copy, tmp_path):
    tokens = run(LLM(copy), PROMPT, greedy(8)).outputs[0].token_ids
    edit_json(copy / "generation_config.json", max_new_tokens=1, eos_token_id=tokens[4])
    edit_json(tmp_path / "generation_config.json", max_new_tokens=3, do_sample=False)
    own, given, none = (LLM(copy, generation_config=x) for x in ("auto", tmp_path, "vllm"))
    assert len(run(own, PROMPT, None).outputs[0].token_ids) == 1
    assert run(given, PROMPT, None).outputs[0].token_ids == tokens[:3]
    assert none.engine.info.defaults == {}
    for llm in (own, given, none):
        assert run(llm, PROMPT, SamplingParams(temperature=0)).outputs[0].token_ids == tokens[:5]
    assert len({own.fingerprint, given.fingerprint, none.fingerprint}) == 3


def test_bad_values_are_named(tiny, tmp_path):
    with pytest.raises(ValueError, match=r"generation_config must be .* a folder with"):
        LLM(tiny, generation_config=tmp_path)
    with pytest.raises(ValueError, match=r"the tokenizer .* has no tokenizer\.json"):
        LLM(tiny, tokenizer=tmp_path)
    with pytest.raises(ValueError, match="hf_overrides must be JSON"):
        LLM(tiny, hf_overrides={"dtype": torch.float16})


def test_options_for_another_node_have_no_relative_paths(tiny, words, monkeypatch):
    monkeypatch.chdir(words.parent)
    given = EngineConfig(tokenizer="words", generation_config="words", download_dir="words")
    checkpoint = find_checkpoint(tiny, EngineConfig())
    _, moved = pinned(tiny, checkpoint, given)
    assert moved.tokenizer == moved.generation_config == moved.download_dir == str(words)
    on_the_hub = EngineConfig(tokenizer="org/words")
    assert pinned(tiny, checkpoint, on_the_hub) == (str(tiny), on_the_hub)


@pytest.mark.slow
@pytest.mark.full
def test_the_server_obeys_them_as_the_library_does(tiny, words):
    edit_json(words / "generation_config.json", do_sample=False, frequency_penalty=-2)
    edit_json(words / "generation_config.json", max_new_tokens=12)
    options = {"dtype": "half", "tokenizer": words, "generation_config": words}
    llm = LLM(tiny, hf_overrides={"rope_theta": 70}, **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with Server(tiny, *flags, '--hf-overrides={"rope_theta": 70}') as server:
        reply = server.chat()
    assert reply.system_fingerprint == llm.fingerprint
    assert reply.choices[0].message.content == llm.chat(HI, use_tqdm=False)[0].outputs[0].text
