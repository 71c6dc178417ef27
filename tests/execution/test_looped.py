"""Looped models against their authors' code, loop-level batching, and the swap store."""

import json
import shutil
from array import array

import numpy as np
import pytest
from support.checkpoints import LOOPED, TINY, edit_json
from support.driving import (
    answer,
    assert_nothing_leaked,
    chosen_logprobs,
    drain,
    granted,
    greedy,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)

from samebits import LLM
from samebits.execution.flight import Flight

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
    model, spread = llm.engine._executor.runner.model, 8 * 0.008703882797784892
    [noise] = model.start(np.arange(256), noise=True)
    assert noise.std() == pytest.approx(0.9866 * spread, rel=0.02) and abs(noise).max() < 3 * spread
    assert len(np.unique(noise, axis=0)) == 256
    assert (model.start(np.array([7, 3]), noise=True)[0] == noise[[7, 3]]).all()
    zeros = LLM(TINY / "huginn", initial_state="zeros")
    assert answer(run(llm, PROMPT, greedy())) != answer(run(zeros, PROMPT, greedy()))


def test_the_shared_layout_warns_and_needs_one_plane(caplog):
    def blocks(layout):
        return LLM(
            TINY / "ouro", kv_layout=layout, kv_cache_memory_bytes=2**22
        ).engine.last_step.free_blocks

    assert blocks("shared") == 4 * blocks("last_exited") and "quality can collapse" in caplog.text


def test_depths_share_passes_and_exited_rows_are_replaced_at_once():
    llm = LLM(TINY / "ouro", max_num_batched_tokens=256)
    engine, runner, passes = llm.engine, llm.engine._executor.runner, []
    for depth in (1, 2, 3, 4):
        engine.add_request(str(depth), ids(PROMPT), greedy(100, max_loops=depth))
    engine.step()
    core = runner._core
    runner._core = lambda batch, *x: passes.append(batch.planes.tolist()) or core(batch, *x)
    lengths = {x.request_id: len(x.outputs[0].token_ids) for _ in range(12) for x in engine.step()}
    assert lengths == {"1": 13, "2": 7, "3": 5, "4": 4}
    assert [len(planes) for planes in passes] == [4] * 12 and len(set(passes[3])) == 3
    for depth, output in drain(engine)[0].items():
        assert answer(output) == answer(
            run(LLM(TINY / "ouro"), PROMPT, greedy(100, max_loops=int(depth)))
        )


def test_rows_in_flight_count_against_the_budget_and_outlive_an_abort():
    llm = LLM(TINY / "huginn", max_num_batched_tokens=24, block_size=4)
    engine = llm.engine
    poison_new_blocks(llm)
    engine.add_request("quick", ids([9]), greedy(40, max_loops=1)), engine.step()
    engine.add_request("writer", ids(PROMPT), greedy()), engine.step()
    engine.add_request("reader", ids(PROMPT + PROMPT), greedy()), engine.step()
    assert engine.last_step.grants == {"quick": 1, "reader": 2}
    engine.abort_request("writer")
    reader = drain(engine)[0]["reader"]
    assert reader.num_cached_tokens == 20
    assert answer(reader) == answer(run(LLM(TINY / "huginn"), PROMPT + PROMPT, greedy()))
    assert_nothing_leaked(llm)


@pytest.mark.parametrize(("table", "first_to_land"), [([0, 1, 3], 2), ([4, 5, 3], 1)])
def test_a_shallow_span_lands_no_sooner_than_the_span_that_writes_its_prefix(table, first_to_land):
    runner = LLM(TINY / "huginn", block_size=4).engine._executor.runner
    writer = Flight(PROMPT[:9], 0, array("i", [0, 1, 2]), depths=[6] * 9, wanted=8)
    reader = Flight(PROMPT[8:9], 8, array("i", table), depths=[1], wanted=0)
    assert runner.run([writer, reader])[0] == [writer, reader][-first_to_land:]


def displaced(swap_space):
    options = {"scheduling_policy": "priority", "preemption_mode": "swap", "max_num_seqs": 1}
    llm = LLM(TINY / "ouro", swap_space=swap_space, enable_prefix_caching=False, **options)
    llm.engine.add_request("slow", ids(PROMPT), greedy(), priority=1), llm.engine.step()
    llm.engine.add_request("urgent", ids([9]), greedy()), llm.engine.step()
    assert llm.engine.last_step.preempted == ["slow"]
    return llm


@pytest.mark.parametrize(("spare", "recomputed"), [(0, 0), (-1, 21)])
def test_a_full_swap_store_falls_back_to_recompute(spare, recomputed):
    two_blocks = 2 * 16 * 4 * 2 * 2 * 4 * 32 * 2  # slots, loops, layers, K and V, heads, dim, bytes
    llm = displaced((two_blocks + spare) / 2**30)
    outputs, steps = drain(llm.engine)
    assert granted(steps, "slow") == 7 + recomputed
    assert answer(outputs["slow"]) == answer(run(LLM(TINY / "ouro"), PROMPT, greedy()))


def test_an_aborted_victim_frees_its_snapshot():
    llm = displaced(1)
    assert llm.engine._scheduler.swap.bytes > 0
    llm.engine.abort_request("slow")
    assert llm.engine._scheduler.swap.bytes == 0
