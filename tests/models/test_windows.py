"""Blocks that slide out of a window are freed, and no answer notices."""

import pytest
from support.driving import (
    answer,
    assert_nothing_leaked,
    drain,
    granted,
    greedy,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)
from support.families import HAS_WINDOW, WINDOW

from samebits import LLM
from samebits.engine.request import ResumeState

PROMPT = random_tokens(10 * WINDOW)
LAYER_BYTES = 4 * 2 * 2 * 24 * 2  # of a block: slots, K and V, heads, head_dim, float16


@pytest.fixture(params=HAS_WINDOW)
def folder(request, folders):
    return folders[request.param]


def open_llm(folder, **options):
    llm = LLM(folder, block_size=4, **options)
    poison_new_blocks(llm)
    return llm


def pools(llm):
    return {group.window: group.pool for group in llm.engine.parts.scheduler.tables.groups}


def alone(folder, prompt, params):
    """The answer from one chunk, so that nothing has left the window before it is read."""
    return answer(run(LLM(folder, enable_chunked_prefill=False), prompt, params))


@pytest.mark.parametrize("chunk", [3, 3 * WINDOW])
def test_a_windowed_layer_holds_its_window_and_one_chunk(folder, chunk):
    llm = open_llm(folder, max_num_batched_tokens=chunk)
    pool, executor, held = pools(llm)[WINDOW], llm.engine.parts.executor, []
    run_step = executor.run
    executor.run = lambda *work: held.append(len(pool.holders)) or run_step(*work)
    llm.engine.add_request("a", ids(PROMPT), greedy(30))
    outputs, steps = drain(llm.engine)
    assert steps[1].grants == {"a": chunk}
    assert max(held) <= (WINDOW + chunk) // 4 + 2 and max(held[-20:]) == 3
    assert answer(outputs["a"]) == alone(folder, PROMPT, greedy(30))
    assert_nothing_leaked(llm)


def test_a_hit_comes_from_blocks_that_have_slid_out(folder):
    llm, branch = open_llm(folder, max_num_batched_tokens=8), PROMPT[:22] + [5] * 9
    llm.engine.add_request("first", ids(PROMPT), greedy(30))
    while not llm.engine.step():
        pass
    [first] = llm.engine.parts.scheduler.running
    assert set(first.tables[WINDOW][:6]) == {-1}
    llm.engine.add_request("branch", ids(branch), greedy())
    output = drain(llm.engine)[0]["branch"]
    assert output.num_cached_tokens == 20
    assert answer(output) == alone(folder, branch, greedy())


def test_a_hit_needs_the_window_before_it_and_no_more(folder):
    llm = open_llm(folder)
    run(llm, PROMPT, greedy(1))
    pool = pools(llm)[WINDOW]
    blocks = list(pool._keys)  # in order of position
    for block in (*blocks[:12], blocks[16]):
        pool.unpublish(block)
    output = run(llm, PROMPT, greedy())
    assert output.num_cached_tokens == 16 * 4
    assert answer(output) == alone(folder, PROMPT, greedy())


@pytest.mark.parametrize("drafter", ["own", "stranger", "gemma2"])
def test_drafts_cross_the_windows_edge(folder, folders, drafter):
    """More than a window of them, so that the last sees nothing that was committed."""
    drafts = {"model": folder if drafter == "own" else folders[drafter], "adaptive": False}
    llm = open_llm(folder, speculative_config=drafts | {"num_speculative_tokens": WINDOW + 2})
    params = greedy(40, temperature=1, seed=0)
    llm.engine.add_request("a", ids(PROMPT[:3]), params)
    outputs, steps = drain(llm.engine)
    assert steps[1].drafted == WINDOW + 2
    assert all(step.accepted == step.drafted for step in steps) == (
        drafter == "own" or folders[drafter] == folder
    )
    assert answer(outputs["a"]) == alone(folder, PROMPT[:3], params)
    assert_nothing_leaked(llm)


def test_a_snapshot_holds_only_the_window_and_moves_to_another_engine(folder):
    plain = {"speculative_config": {"method": "none"}}
    prefill, decode = (open_llm(folder, **plain).engine for _ in range(2))
    params = greedy(n=2, temperature=1, seed=0, logprobs=None)
    checked = prefill.intake.check(ids(PROMPT), params)
    prefill.submit([request := prefill.build("a", checked, ResumeState(prefill_only=True))])
    begun = drain(prefill)[0]["a"].outputs
    groups = prefill.parts.executor.runner.caches.kv
    for group, blocks in zip(groups, request.snapshot.contents, strict=True):
        assert len(blocks) == (2 if group.window else 18)
    history = tuple([(choice.token_ids[0], 1)] for choice in begun)
    decode.submit(
        [decode.build("a", checked, ResumeState(history=history, snapshot=request.snapshot))]
    )
    outputs, steps = drain(decode)
    assert granted(steps, "a") == 2 * 7
    assert answer(outputs["a"]) == alone(folder, PROMPT, params)


def test_a_cache_of_one_window_and_one_chunk_serves_the_whole_context(folders):
    folder, prompt = folders["mistral_windowed"], random_tokens(400)
    llm = open_llm(folder, num_blocks=5, max_num_batched_tokens=8)
    assert llm.engine.model_config.max_model_len == 512
    assert answer(run(llm, prompt, greedy())) == alone(folder, prompt, greedy())
    with pytest.raises(ValueError, match="max_model_len is 512, but the cache holds only 16"):
        LLM(folder, block_size=4, num_blocks=4, max_num_batched_tokens=8, max_model_len=512)


@pytest.mark.parametrize(
    ("layers", "max_model_len", "full", "windowed", "longest"),
    [
        (600, None, 200, 200, 512),
        (300, None, 128, 86, 512),
        (180, None, 120, 30, 480),
        (138, 512, 128, 5, 512),
    ],
)
def test_windows_give_up_memory_only_for_the_longest_sequence(
    folders, layers, max_model_len, full, windowed, longest
):
    """Two of this model's three layers have a window."""
    options = {"max_num_batched_tokens": 8, "max_model_len": max_model_len}
    llm = open_llm(folders["ministral"], kv_cache_memory_bytes=layers * LAYER_BYTES, **options)
    assert {window: pool.size for window, pool in pools(llm).items()} == {
        None: full,
        WINDOW: windowed,
    }
    assert llm.engine.model_config.max_model_len == longest
    assert run(llm, random_tokens(longest - 2), greedy()).outputs[0].finish_reason == "length"
