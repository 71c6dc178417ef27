"""What the fingerprint follows, and what it does not."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support.checkpoints import edit_json, edit_tensors, read_tensors
from support.driving import answer, greedy, random_tokens, run

from samebits import LLM
from samebits.backends.cpu.backend import CpuBackend
from samebits.checkpoints.opening import open_checkpoint
from samebits.config import EngineConfig
from samebits.loading.model import open_model
from samebits.version import NUMERICS


def test_the_fingerprint_covers_what_changes_answers_and_nothing_else(copy, folders):
    def fingerprint(folder=folders["huginn"], **options):
        return LLM(folder, **options).fingerprint

    scheduling = {"block_size": 4, "threads": 1, "max_num_batched_tokens": 3, "num_blocks": 500}
    assert fingerprint(**scheduling, preemption_mode="swap", num_loops=6) == fingerprint()
    changes = [{}, {"num_loops": 2}, {"kv_layout": "shared"}, {"initial_state": "zeros"}]
    changes += [{"kv_cache_dtype": "float32"}, {"max_model_len": 99}, {"num_blocks": 4}]
    changes += [{"quantization": "int8"}, {"quantization": "int4"}]
    changes += [
        {"logprobs_mode": "processed_logprobs"},
        {"pooler_config": {"pooling_type": "MEAN"}},
    ]
    seen = [fingerprint(**options) for options in [*changes, {"load_format": "dummy"}]]
    seen += [fingerprint(dtype="float16"), fingerprint(hf_overrides={"norm_eps": 0.1})]
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    for edit in [
        lambda: None,
        lambda: edit_tensors(copy, {"model.norm.weight": np.ones(100, "f")}),
        lambda: edit_json(copy / "config.json", rms_norm_eps=0.1),
        lambda: edit_json(copy / "generation_config.json", temperature=0.1),
        lambda: edit_json(copy / "tokenizer.json", added_tokens=tokenizer["added_tokens"][:3]),
        lambda: (copy / "chat_template.jinja").write_text("x"),
        lambda: edit_json(copy / "added_tokens.json", new=261),
        lambda: edit_json(copy / "special_tokens_map.json", bos_token="<|endoftext|>"),
    ]:
        edit()
        seen.append(fingerprint(copy))
    assert len(set(seen)) == len(seen)


def test_options_that_change_nothing_keep_it(llm, tiny, tmp_path):
    options = {"dtype": "bfloat16", "tokenizer": tiny, "download_dir": tmp_path}
    options |= {"hf_overrides": {"head_dim": 24}, "generation_config": "vllm"}
    assert LLM(tiny, **options).fingerprint == llm.fingerprint


def test_the_shared_layout_is_the_default_one_in_an_ordinary_model(llm, tiny, caplog):
    shared, prompt = LLM(tiny, kv_layout="shared"), random_tokens(40)
    assert "has no effect" in caplog.text and shared.fingerprint == llm.fingerprint
    assert shared.engine.config.kv_layout == "last_exited"
    assert answer(run(shared, prompt, greedy())) == answer(run(llm, prompt, greedy()))


@pytest.mark.slow
def test_it_names_the_numerics_version_and_not_the_release(llm, tiny):
    def fingerprint_with(change):
        code = f"import samebits.version as v; {change}; import samebits as s; "
        code += f"print(s.LLM({str(tiny)!r}).fingerprint)"
        return subprocess.check_output([sys.executable, "-c", code], text=True).strip()

    assert llm.fingerprint.startswith(f"n{NUMERICS}-")
    assert fingerprint_with("v.VERSION = '99.0.0'") == llm.fingerprint
    assert fingerprint_with("v.NUMERICS = 99").startswith("n99-")


def test_each_tensor_has_a_hash_of_its_own(copy):
    def hashes():
        return (
            open_model(open_checkpoint(copy), CpuBackend(1), EngineConfig()).load("auto")[1].hashes
        )

    before, fingerprint, tensors = hashes(), LLM(copy).fingerprint, read_tensors(copy)
    assert before.keys() == tensors.keys()
    k, v = (f"model.layers.0.self_attn.{x}_proj.weight" for x in "kv")
    edit_tensors(copy, {k: tensors[v], v: tensors[k]})
    assert hashes() == before | {k: before[v], v: before[k]}
    assert LLM(copy).fingerprint != fingerprint
