"""Recurrent states in a whole engine. Each answer is compared with the request's own, alone."""

import logging

import pytest
from support.driving import (
    answer,
    assert_nothing_leaked,
    draft_runner_of,
    drain,
    granted,
    greedy,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)
from support.schedules.driver import lone_engine

from samebits import LLM
from samebits.engine.request import ResumeState
from samebits.util.errors import EngineError

PROMPT = random_tokens(77)
SAMPLED = {"temperature": 1, "seed": 0}
DRAFTERS = [None, "ngram", "qwen3_5", "lfm2", "stranger"]
# Of qwen3_5: two layers' convolutions and recurrences, and a block of its one attention layer.
STATE_BYTES, BLOCK_BYTES = 4 * 2 * (3 * 320 + 6 * 21 * 64), 16 * 2 * 2 * 24 * 2


@pytest.fixture
def open_llm(folders):
    def open_llm(drafter=None, family="qwen3_5", **options):
        if drafter:
            own = {"method": "ngram", "prompt_lookup_min": 1}
            own = own if drafter == "ngram" else {"model": folders[drafter]}
            options["speculative_config"] = own | {"num_speculative_tokens": 5, "adaptive": False}
        poison_new_blocks(llm := LLM(folders[family], **options))
        return llm

    return open_llm


@pytest.fixture
def check(folders):
    def check(output, params, family="qwen3_5"):
        alone = run(lone_engine(folders[family]), output.prompt_token_ids, params)
        assert answer(output) == answer(alone)
        return output

    return check


def serve(llm, prompt, params):
    llm.engine.add_request("a", ids(prompt), params)
    outputs, steps = drain(llm.engine)
    assert_nothing_leaked(llm)
    return outputs["a"], steps


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_the_next_turn_resumes_within_a_block_of_the_last_ones_end(open_llm, check, drafter):
    llm, history, params = open_llm(drafter), [], greedy(45, **SAMPLED)
    for turn in range(4):
        output, steps = serve(llm, history + random_tokens(21, seed=turn), params)
        assert check(output, params).num_cached_tokens == max(len(history) - 1, 0) // 16 * 16
        history = output.prompt_token_ids + output.outputs[0].token_ids
    drafted, accepted = sum(x.drafted for x in steps), sum(x.accepted for x in steps)
    assert bool(drafted) == bool(drafter)
    assert (accepted == drafted) == (drafter in (None, "qwen3_5"))


@pytest.mark.parametrize("drafter", DRAFTERS[:3])
@pytest.mark.parametrize(("length", "cached"), [(77, 64), (66, 48)])
def test_so_does_one_whose_template_drops_the_reasoning(open_llm, check, drafter, length, cached):
    """It drops the tokens that opened the reasoning too, which were the end of the last prompt."""
    llm, params = open_llm(drafter), greedy(40)
    serve(llm, PROMPT[:length], params)
    output, _ = serve(llm, PROMPT[: length - 4] + random_tokens(30, seed=1), params)
    assert check(output, params).num_cached_tokens == cached


@pytest.mark.parametrize("drafter", DRAFTERS[:3])
@pytest.mark.parametrize("caching", [True, False])
def test_choices_compute_their_prompt_once(open_llm, check, drafter, caching):
    params = greedy(9, n=3, **SAMPLED)
    output, steps = serve(open_llm(drafter, enable_prefix_caching=caching), PROMPT, params)
    check(output, params)
    rejected = sum(step.drafted - step.accepted for step in steps)
    assert granted(steps, "a") - rejected == 77 + 2 * (77 - 64) + 3 * 8


@pytest.mark.parametrize("drafter", DRAFTERS[:3])
@pytest.mark.parametrize(("together", "cached"), [(False, [0, 0, 32, 32]), (True, [0, 32, 32, 32])])
def test_a_shared_system_prompt(open_llm, check, drafter, together, cached):
    llm, prompts = open_llm(drafter), [PROMPT[:40] + random_tokens(50, x) for x in range(1, 5)]
    if together:
        outputs = llm.generate(list(map(ids, prompts)), greedy(), use_tqdm=False)
    else:
        outputs = [run(llm, prompt, greedy()) for prompt in prompts]
    assert [check(output, greedy()).num_cached_tokens for output in outputs] == cached


def test_a_state_may_be_evicted_while_its_blocks_remain(open_llm, check):
    llm = open_llm(kv_cache_memory_bytes=4 * STATE_BYTES + 60 * BLOCK_BYTES)
    tables = llm.engine.parts.scheduler.tables
    assert (tables.states.pool.size, tables.groups[0].pool.size) == (4, 60)
    run(llm, PROMPT, greedy(2))
    assert check(run(llm, PROMPT, greedy(2)), greedy(2)).num_cached_tokens == 64
    for seed in range(1, 5):
        run(llm, random_tokens(77, seed), greedy(2))
    llm.engine.add_request("a", ids(PROMPT), greedy(2))
    prefix = tables.find_prefix(llm.engine.requests.by_id["a"].leader)
    assert (prefix.junction, prefix.cached) == (64, 0)
    assert check(drain(llm.engine)[0]["a"], greedy(2)).num_cached_tokens == 0
    assert run(llm, PROMPT, greedy(2)).num_cached_tokens == 64
    llm.reset_prefix_cache()
    assert not tables.states.pool.saved
    assert_nothing_leaked(llm)


@pytest.mark.parametrize(("mode", "resumed"), [("recompute", 32), ("swap", 42)])
@pytest.mark.parametrize("family", ["qwen3_5", "granite_hybrid", "lfm2"])
def test_a_preemption_in_mid_prefill(open_llm, check, family, mode, resumed):
    options = {"scheduling_policy": "priority", "max_num_seqs": 1, "max_num_batched_tokens": 21}
    llm = open_llm(None, family, preemption_mode=mode, **options)
    llm.engine.add_request("slow", ids(PROMPT), greedy(), priority=1)
    llm.engine.step(), llm.engine.step()
    llm.engine.add_request("urgent", ids(random_tokens(30, seed=1)), greedy())
    outputs, steps = drain(llm.engine)
    assert steps[0].preempted == ["slow"] and granted(steps, "slow") == 77 + 7 - resumed
    check(outputs["slow"], greedy(), family)
    assert_nothing_leaked(llm)


def test_a_snapshot_carries_the_state_to_another_engine(open_llm, check):
    prefill, decode = open_llm().engine, open_llm("qwen3_5")
    params = greedy(n=2, logprobs=None, **SAMPLED)
    checked = prefill.intake.check(ids(PROMPT), params)
    prefill.submit([request := prefill.build("a", checked, ResumeState(prefill_only=True))])
    history = tuple([(choice.token_ids[0], 1)] for choice in drain(prefill)[0]["a"].outputs)
    assert request.snapshot.bytes == STATE_BYTES + 5 * BLOCK_BYTES
    resume = ResumeState(history=history, snapshot=request.snapshot)
    decode.engine.submit([decode.engine.build("a", checked, resume)])
    outputs, steps = drain(decode.engine)
    assert granted(steps, "a") == 2 * 7
    check(outputs["a"], params)
    assert_nothing_leaked(decode)


@pytest.mark.parametrize("failing", ["target", "drafter"])
@pytest.mark.parametrize("then", ["retry", "fail", "abort"])
def test_a_step_that_fails_after_its_states_were_written(open_llm, check, failing, then):
    llm, params = open_llm("lfm2", max_num_batched_tokens=40), greedy(30, n=2, **SAMPLED)
    executor = llm.engine.parts.executor
    runner = executor.runner if failing == "target" else executor.drafter.drafters[-1]._runner
    logits, calls = runner.logits, []

    def every_seventh(hidden, *_):
        calls.append(hidden)
        if len(calls) % 7 == 3:
            raise MemoryError
        return logits(hidden)

    runner.logits, outputs = every_seventh, []
    llm.engine.add_request("a", ids(PROMPT), params)
    while llm.engine.has_unfinished_requests():
        try:
            outputs += llm.engine.step()
        except MemoryError:
            if then == "fail":
                outputs += llm.engine.fail_step(EngineError("planted"))
            elif then == "abort":
                llm.engine.abort_request("a")
    assert len(calls) >= 3
    if then == "retry":
        check(outputs[-1], params)
    assert_nothing_leaked(llm)


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_a_hybrid_drafter_resumes_from_its_own_saved_states(open_llm, check, family):
    llm, rows = open_llm("qwen3_5", family), []
    first = run(llm, PROMPT, greedy(30))
    runner = draft_runner_of(llm)
    whole = runner.run
    runner.run = lambda flights: rows.append(flights[0].start) or whole(flights)
    second, _ = serve(llm, PROMPT + first.outputs[0].token_ids + [7] * 20, greedy())
    assert rows[0] == check(second, greedy(), family).num_cached_tokens == 96


def test_a_hybrid_drafts_for_a_model_whose_gate_decides_depths(folders):
    drafts = {"model": folders["lfm2"], "adaptive": False}
    llm, params = LLM(folders["ouro"], block_size=2, speculative_config=drafts), greedy(20)
    params.exit_threshold = 0.6
    output, steps = serve(llm, PROMPT[:5], params)
    assert sum(step.drafted for step in steps) and len(set(output.outputs[0].exit_loops)) > 1
    assert answer(output) == answer(run(lone_engine(folders["ouro"]), PROMPT[:5], params))
    assert_nothing_leaked(llm)


def test_drafts_leave_saved_states_their_slots(open_llm, check):
    llm = open_llm("ngram", kv_cache_memory_bytes=2 * 6 * STATE_BYTES)
    run(llm, PROMPT, greedy(2))
    params = greedy(12, allowed_token_ids=[70])
    output, steps = serve(llm, [70] * 3, params)
    assert max(step.accepted for step in steps) == 6 - 2 - 1
    check(output, params)
    assert run(llm, PROMPT, greedy(2)).num_cached_tokens == 64


def test_states_and_blocks_share_one_budget(open_llm, caplog):
    with caplog.at_level(logging.WARNING):
        llm = open_llm(kv_cache_memory_bytes=2 * 9 * STATE_BYTES, max_num_seqs=3)
    assert llm.engine.parts.scheduler.max_seqs == 2 and "suffice for 2 sequences" in caplog.text
    assert llm.engine.config.num_blocks == 9 * STATE_BYTES // BLOCK_BYTES
    with pytest.raises(ValueError, match=f"does not hold 4 recurrent states of {STATE_BYTES} b"):
        open_llm(kv_cache_memory_bytes=4 * STATE_BYTES)
