import subprocess
import sys

import numpy as np
import pytest
from support.driving import answer, assert_follows, drain, granted, greedy, ids, random_tokens, run

from samebits import LLM, SamplingParams
from samebits.backends.cpu.backend import CpuBackend
from samebits.backends.draws import Draw

PROMPT = random_tokens(11)
VOCAB = 301


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(2)


def draw_many(backend, logits, count, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    keys = np.random.default_rng(1).integers(0, 2**64, count, np.uint64).tolist()
    draws = [Draw(key, temperature, top_k, top_p, min_p) for key in keys]
    return backend.sample(backend.upload(np.tile(logits, (count, 1))), len(logits), draws)


def by_sorting(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")
    p = np.exp((logits[order] - logits.max()) / temperature)
    p[p < min_p] = 0
    p[top_k or len(p) :] = 0
    p[np.cumsum(p) - p >= top_p * p.sum()] = 0
    return (p / p.sum())[np.argsort(order)]


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3.0},
        {"top_k": 7},
        {"top_k": 250, "temperature": 4.0},
        {"top_p": 0.6},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.01},
    ],
)
def test_samples_follow_the_filtered_distribution(backend, filters):
    logits = np.random.default_rng(0).normal(0, 2, VOCAB).astype(np.float32)
    assert_follows(draw_many(backend, logits, 40_000, **filters), by_sorting(logits, **filters))


def test_ties_go_to_the_lowest_id(backend):
    logits = np.full(100, -50, np.float32)
    logits[[90, 17, 40, 3]] = -1
    assert set(draw_many(backend, logits, 5, temperature=0)) == {3}
    assert set(draw_many(backend, logits, 200, top_k=3)) == {3, 17, 40}
    assert set(draw_many(backend, logits, 200, top_p=0.5)) == {3, 17}
    [score] = backend.score(backend.upload(logits[None]), 100, [40], 5)
    assert (score.rank, score.top_tokens) == (3, [3, 17, 40, 90, 0])


def test_a_requests_choices_and_positions_follow_the_model(llm):
    entries = run(llm, PROMPT, greedy(1, logprobs=VOCAB)).outputs[0].logprobs[0]
    logprobs = np.array([entries[token].logprob for token in range(VOCAB)])
    assert [entries[token].rank for token in np.argsort(-logprobs)] == list(range(1, VOCAB + 1))
    choices = run(llm, PROMPT, SamplingParams(n=3000, max_tokens=1, seed=0)).outputs
    assert_follows([x.token_ids[0] for x in choices], np.exp(logprobs))
    flat = SamplingParams(temperature=1e9, max_tokens=500, seed=0, allowed_token_ids=range(5, 25))
    assert_follows(run(llm, PROMPT, flat).outputs[0].token_ids, np.r_[[0] * 5, [0.05] * 20])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-4},
        {"temperature": 1e-300},
        {"top_p": 1e-4},
        {"top_p": 1e-300},
        {"top_k": 1},
        {"min_p": 1},
    ],
)
def test_extreme_settings_approach_greedy_and_leave_logprobs_unfiltered(llm, options):
    sampled = run(llm, PROMPT, greedy(**{"temperature": 1, "prompt_logprobs": 1} | options))
    assert answer(sampled) == answer(run(llm, PROMPT, greedy(prompt_logprobs=1)))
    assert all(
        -30 < x.logprob < 0 for entries in sampled.prompt_logprobs[1:] for x in entries.values()
    )


def test_every_way_of_turning_top_k_off(llm):
    def tokens(top_k):
        return (
            run(llm, PROMPT, SamplingParams(top_k=top_k, seed=3, max_tokens=30))
            .outputs[0]
            .token_ids
        )

    assert tokens(0) == tokens(-1) == tokens(None) == tokens(VOCAB) == tokens(10**30) != tokens(5)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.6},
        {"repetition_penalty": 0.4},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.6},
        {"presence_penalty": 2, "frequency_penalty": 0.5, "allowed_token_ids": [7, 8, 9, 300]},
        {"logit_bias": {7: 4, 8: 3.5}, "repetition_penalty": 1.3},
    ],
)
def test_penalties_and_biases_pick_what_the_formula_picks(tiny, monkeypatch, options):
    llm = LLM(tiny, speculative_config={"method": "none"})
    runner, seen = llm.engine.parts.executor.runner, []
    logits = runner.logits
    monkeypatch.setattr(runner, "logits", lambda x, _: seen.append(logits(x).copy()) or seen[-1])
    tokens = run(llm, PROMPT, greedy(30, **options)).outputs[0].token_ids
    for i, token in enumerate(tokens):
        z = seen[i][0, :VOCAB].astype(float)
        for biased, bias in options.get("logit_bias", {}).items():
            z[biased] += bias
        penalty = options.get("repetition_penalty", 1)
        for old in set(PROMPT + tokens[:i]):
            z[old] = z[old] / penalty if z[old] > 0 else z[old] * penalty
        for old in set(tokens[:i]):
            z[old] -= options.get("presence_penalty", 0)
            z[old] -= options.get("frequency_penalty", 0) * tokens[:i].count(old)
        assert token == max(options.get("allowed_token_ids", range(VOCAB)), key=lambda t: z[t])
    assert tokens != run(llm, PROMPT, greedy(30)).outputs[0].token_ids


def test_min_tokens_holds_off_stop_tokens_and_strings(llm):
    eager = {"logit_bias": {2: 100}, "ignore_eos": False}
    assert run(llm, PROMPT, greedy(**eager)).outputs[0].token_ids == [2]
    held = run(llm, PROMPT, greedy(min_tokens=3, **eager)).outputs[0]
    assert held.token_ids.index(2) == 3 and held.finish_reason == "stop"
    [a] = llm.engine.intake.tokenizer.encode("a")
    held = run(llm, PROMPT, greedy(min_tokens=3, logit_bias={a: 100}, stop="a")).outputs[0]
    assert (held.text, held.stop_reason) == ("aaa", "a")


@pytest.mark.parametrize("caching", [True, False])
def test_choices_differ_repeat_and_prefill_once(tiny, caching):
    llm = LLM(tiny, block_size=4, max_num_batched_tokens=16, enable_prefix_caching=caching)
    prompt, params = ids(random_tokens(41)), SamplingParams(n=4, seed=0, ignore_eos=True)
    llm.engine.add_request("a", prompt, params)
    llm.engine.add_request("b", ids(PROMPT), greedy(1))
    outputs, steps = drain(llm.engine)
    choices = outputs["a"].outputs
    assert [x.index for x in choices] == [0, 1, 2, 3]
    assert len({tuple(x.token_ids) for x in choices}) == 4
    assert granted(steps, "a") == 41 + 3 * 1 + 4 * 15
    assert "b" in steps[2].grants  # the waiting choices did not close admission
    again = run(llm, prompt, params)
    assert answer(again) == answer(outputs["a"]) and again.num_cached_tokens == 40 * caching
    assert (
        run(llm, prompt, SamplingParams(seed=0, ignore_eos=True)).outputs[0].token_ids
        == choices[0].token_ids
    )


def test_an_unseeded_prompt_gets_a_fresh_seed_that_replays_it(llm, tiny):
    np.random.seed(0)
    first, second = llm.generate([ids(PROMPT)] * 2, SamplingParams(ignore_eos=True), use_tqdm=False)
    assert np.random.random() == np.random.RandomState(0).random()
    assert answer(first) != answer(second) and 0 <= first.seed < 2**53
    assert answer(run(llm, PROMPT, SamplingParams(ignore_eos=True, seed=first.seed))) == answer(
        first
    )
    code = f"import samebits; print(samebits.LLM({str(tiny)!r}).generate('a')[0].seed)"
    assert len({subprocess.check_output([sys.executable, "-c", code]) for _ in range(2)}) == 2
