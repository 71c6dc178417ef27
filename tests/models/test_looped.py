"""Looped families against their authors' code."""

import json
import shutil

import numpy as np
import pytest
from support.checkpoints import LOOPED, TINY, edit_json
from support.driving import (
    answer,
    chosen_logprobs,
    greedy,
    random_tokens,
    run,
)

from samebits import LLM

PROMPT = random_tokens(21)
CASES = [
    pytest.param(family, case, id=f"{family}-{i}")
    for family in LOOPED
    for i, case in enumerate(json.loads((TINY / family / "expected.json").read_text()))
]


@pytest.mark.parametrize(("family", "case"), CASES)
def test_expected_outputs(family, case):
    llm = LLM(
        TINY / family, num_loops=case.get("loops"), initial_state="zeros", kv_cache_dtype="float32"
    )
    exits = {name: case[name] for name in ("exit_threshold", "min_loops") if name in case}
    tokens, prompt = case["greedy_token_ids"], case["prompt_token_ids"]
    output = run(llm, prompt, greedy(len(tokens), prompt_logprobs=0, **exits))
    [choice] = output.outputs
    assert choice.token_ids == tokens
    assert choice.exit_loops == (case["exit_loops"] if exits else [case["loops"]] * len(tokens))
    assert chosen_logprobs(choice.logprobs, tokens) == pytest.approx(
        case["greedy_logprobs"], abs=1e-3
    )
    if not exits:
        found = chosen_logprobs(output.prompt_logprobs, prompt)
        assert found == pytest.approx(case["prompt_logprobs"], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("nanbeige", "loop_share_kv", True),
        ("nanbeige", "attention_bias", True),
        ("nanbeige", "loop_loss_weights", [0.5]),
        ("nanbeige", "skip_loop_final_norm", True),
        ("nanbeige", "pretraining_tp", 2),
        ("nanbeige", "rope_scaling", {"type": "linear", "factor": 2}),
        ("ouro", "use_sliding_window", True),
        ("ouro", "layer_types", ["full_attention", "sliding_attention"]),
        ("ouro", "tie_word_embeddings", True),
        ("ouro", "early_exit_step", 0),
        ("ouro", "early_exit_threshold", 0.5),
        ("huginn", "qk_bias", False),
        ("huginn", "injection_type", "add"),
        ("huginn", "test_time_noise", 0.1),
    ],
)
def test_flags_that_released_checkpoints_leave_off_are_refused(tmp_path, family, name, value):
    shutil.copy(TINY / family / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **{name: value})
    with pytest.raises(ValueError, match=name):
        LLM(tmp_path, load_format="dummy")


def test_huginns_noise_is_a_truncated_normal_keyed_by_position():
    llm = LLM(TINY / "huginn")
    model, spread = llm.engine.parts.executor.runner.model, 8 * 0.008703882797784892
    [noise] = model.initial_state(np.arange(256), noise=True)
    assert noise.std() == pytest.approx(0.9866 * spread, rel=0.02) and abs(noise).max() < 3 * spread
    assert len(np.unique(noise, axis=0)) == 256
    assert (model.initial_state(np.array([7, 3]), noise=True)[0] == noise[[7, 3]]).all()
    zeros = LLM(TINY / "huginn", initial_state="zeros")
    assert answer(run(llm, PROMPT, greedy())) != answer(run(zeros, PROMPT, greedy()))
