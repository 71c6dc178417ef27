import json
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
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

from samebits import LLM, SamplingParams

PROMPT = random_tokens(30)


def test_an_incomplete_prefill_gives_no_output_and_samples_nothing(tiny, monkeypatch):
    engine = LLM(tiny, max_num_batched_tokens=12).engine
    backend, sampled = engine.parts.executor.runner.backend, []
    sample = backend.sample
    monkeypatch.setattr(backend, "sample", lambda *x: sampled.append(1) or sample(*x))
    engine.add_request("a", ids(PROMPT), greedy(1, prompt_logprobs=1))
    seen = [(len(engine.step()), len(sampled), engine.last_step.grants) for _ in range(4)]
    assert seen == [(0, 0, {"a": 12}), (0, 0, {"a": 12}), (1, 1, {"a": 6}), (0, 1, {})]


def test_outputs_are_cumulative_frozen_views(tiny):
    llm = LLM(tiny, max_num_batched_tokens=64)
    llm.engine.add_request("a", ids(PROMPT), greedy(3))
    views = [llm.engine.step()[0] for _ in range(3)]
    [final] = run(llm, PROMPT, greedy(3)).outputs
    for count, view in enumerate(views, 1):
        [choice] = view.outputs
        assert (
            choice.token_ids == final.token_ids[:count]
            and choice.token_ids[-1] == final.token_ids[count - 1]
        )
        assert choice.logprobs == final.logprobs[:count] and final.text.startswith(choice.text)
        assert view.finished == (count == 3)
    with pytest.raises(TypeError):
        views[0].outputs[0].token_ids[0] = 1
    assert pickle.loads(pickle.dumps(views[0])) == views[0]
    assert json.dumps(final.token_ids) and final.cumulative_logprob == sum(
        entries[token].logprob
        for entries, token in zip(final.logprobs, final.token_ids, strict=True)
    )


def test_a_second_turn_hits_the_first_turns_output(llm, tiny):
    first = run(llm, PROMPT, greedy(19))
    prompt = PROMPT + first.outputs[0].token_ids + [7, 8, 9]
    warm = run(llm, prompt, greedy())
    assert (first.num_cached_tokens, warm.num_cached_tokens) == (0, 48)
    assert answer(warm) == answer(run(LLM(tiny, enable_prefix_caching=False), prompt, greedy()))
    llm.reset_prefix_cache()
    assert run(llm, prompt, greedy()).num_cached_tokens == 0


def test_a_cache_salt_separates_prefixes(llm):
    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}, {}]
    assert [run(llm, ids(PROMPT) | x, greedy(1)).num_cached_tokens for x in salts] == [
        0,
        0,
        0,
        28,
        28,
    ]


def test_prompt_logprobs_survive_hits_chunks_and_preemption(llm, tiny):
    prompt, params = random_tokens(200), greedy(2, prompt_logprobs=3)
    runner, rows = llm.engine.parts.executor.runner, []
    logits = runner.logits
    runner.logits = lambda hidden, _: rows.append(len(hidden)) or logits(hidden)
    alone = run(llm, prompt, params)
    assert max(rows) <= 64 and alone.prompt_logprobs[0] is None
    assert all(token in x for token, x in zip(prompt[1:], alone.prompt_logprobs[1:], strict=True))
    assert answer(run(llm, prompt, params)) == answer(alone)

    tight = LLM(tiny, block_size=4, num_blocks=60, long_prefill_token_threshold=9).engine
    tight.add_request("other", ids(random_tokens(100, seed=1)), greedy(40))
    tight.add_request("a", ids(prompt), params)
    outputs, steps = drain(tight)
    assert any("a" in step.preempted for step in steps) and granted(steps, "a") > 201
    assert answer(outputs["a"]) == answer(alone)


def test_the_length_limit_follows_a_small_cache(tiny, caplog):
    llm = LLM(tiny, num_blocks=4)
    assert "lowered from 512 to 64" in caplog.text
    with pytest.raises(ValueError, match=r"64 tokens.*has 100"):
        run(llm, random_tokens(100), greedy())
    [choice] = run(llm, PROMPT, greedy(None)).outputs
    assert (len(choice.token_ids), choice.finish_reason) == (34, "length")


def test_abort_in_every_phase(tiny):
    llm = LLM(tiny, max_num_batched_tokens=20)
    for name, length in {"decoding": 5, "prefilling": 100, "waiting": 5}.items():
        llm.engine.add_request(name, ids(random_tokens(length, length)), greedy(50, n=2))
    llm.engine.step(), llm.engine.step()
    assert list(llm.engine.last_step.grants) == ["decoding", "prefilling"]
    for name in ("waiting", "prefilling", "decoding", "unknown"):
        llm.engine.abort_request(name)
    assert not llm.engine.has_unfinished_requests() and llm.engine.step() == []
    assert_nothing_leaked(llm)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failed_step_loses_nothing_and_leaves_no_false_hit(llm, tiny, monkeypatch, failure):
    poison_new_blocks(llm)
    for name in "ab":
        llm.engine.add_request(name, ids(PROMPT), greedy())

    def fail(*_, **__):
        raise failure

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(llm.engine.parts.executor.runner, "_core", fail)
        llm.engine.step()
    llm.engine.abort_request("a")
    assert answer(drain(llm.engine)[0]["b"]) == answer(run(LLM(tiny), PROMPT, greedy()))


@pytest.mark.parametrize("where", ["allocate", "publish", "release"])
def test_ctrl_c_in_the_bookkeeping_leaves_the_engine_whole(llm, tiny, monkeypatch, where):
    pool = llm.engine.parts.scheduler.tables.groups[0].pool
    original = getattr(pool, where)

    def interrupted(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(pool, where, interrupted)
    poison_new_blocks(llm) if where != "allocate" else None
    with pytest.raises(KeyboardInterrupt):
        llm.generate([ids(PROMPT)] * 3, greedy(), use_tqdm=False)
    assert_nothing_leaked(llm)
    assert answer(run(llm, PROMPT, greedy())) == answer(run(LLM(tiny), PROMPT, greedy()))


def test_generate_leaves_other_requests_their_outputs(llm):
    llm.engine.add_request("0", ids(PROMPT), greedy(2))
    own = run(llm, PROMPT, greedy(5))
    [other] = llm.engine.step()
    assert other.finished and other.outputs[0].token_ids == own.outputs[0].token_ids[:2]


def test_threads_may_share_an_llm(llm):
    prompts = [random_tokens(20, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(lambda x: answer(run(llm, x, greedy(30))), prompts))
    assert shared == [answer(run(llm, x, greedy(30))) for x in prompts]


def test_editing_the_arguments_later_changes_nothing(llm):
    prompt, params = {"prompt_token_ids": np.array(PROMPT)}, greedy(logit_bias={7: 1})
    expected = run(llm, PROMPT, params)
    llm.engine.add_request("a", prompt, params)
    prompt["prompt_token_ids"][:], params.logit_bias[7], params.max_tokens = 0, 100, 1
    assert answer(drain(llm.engine)[0]["a"]) == answer(expected)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        (ids([]), {}, "empty"),
        ("a" * 512, {}, "512 tokens.*has 512"),
        (ids([301]), {}, "from 0 to 300, got 301"),
        (ids([-1]), {}, "got -1"),
        ({"prompt_token_ids": [1.5]}, {}, "got 1.5"),
        ({"prompt": "a", "multi_modal_data": 1}, {}, "multi_modal_data"),
        (7, {}, "a prompt must be"),
        ("\ud800", {}, "surrogate"),
        ("a", {"logit_bias": {301: 1}}, "logit_bias"),
        ("a", {"allowed_token_ids": [301]}, "allowed_token_ids"),
        ("a", {"stop_token_ids": [301]}, "stop_token_ids"),
        ("a", {"logprobs": 302}, "logprobs"),
        ("a", {"min_tokens": 1, "allowed_token_ids": [2]}, "min_tokens"),
        ("a", {"max_loops": 2}, "max_loops"),
        ("a", {"exit_threshold": 0.5}, "exit gate"),
    ],
)
def test_a_batch_is_checked_whole_before_any_of_it_runs(llm, prompt, options, message):
    with pytest.raises(ValueError, match=f"prompt 1: .*{message}"):
        llm.generate(["fine", prompt], [greedy(), SamplingParams(**options)])
    assert not llm.engine.has_unfinished_requests() and not llm.engine.last_step.grants
    assert run(llm, "fine", greedy()).finished


def test_other_misuse(llm):
    llm.engine.add_request("a", "x", greedy())
    with pytest.raises(ValueError, match="duplicate request id 'a'"):
        llm.engine.add_request("a", "y", greedy())
    assert drain(llm.engine)[0]["a"].prompt == "x"
    with pytest.raises(ValueError, match="1 entries for 2 prompts"):
        llm.generate(["a", "b"], [greedy()])
    with pytest.raises(ValueError, match="no messages"):
        llm.chat([])
    assert llm.generate([]) == []
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        llm.generate("a")


def test_text_is_made_while_the_next_step_runs(tiny, monkeypatch):
    engine, params = LLM(tiny).engine, greedy(6, logprobs=2)
    engine.add_request("a", ids(PROMPT), params)
    [choice], made, inside = engine.requests.choices.values(), [], []
    work = engine.parts.executor.runner.backend._threads._work

    def noting(state, thread, calls, joins):
        if not calls:  # the caller joins a run that it started earlier
            inside.append(len(choice._pieces))
        work(state, thread, calls, joins)

    monkeypatch.setattr(engine.parts.executor.runner.backend._threads, "_work", noting)
    while not choice.done:
        engine.advance()
        made.append(len(choice._pieces))
    assert made[:-1] == inside[:-1] and made[0] == 0 and made[-1] == 6 > inside[-1]
    # A stop string makes the text at once.
    eager = run(LLM(tiny), PROMPT, greedy(6, logprobs=2, stop="never said"))
    assert answer(engine.requests.collect()[0]) == answer(eager)
