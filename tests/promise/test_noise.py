"""Noise keys: what one seed shares between prompts, and what a reported key gives back."""

import statistics

import pytest
from support.driving import answer, greedy, random_tokens, run
from support.images import picture, seeing

from samebits import LLM, SamplingParams
from samebits.intake import seeds

QUESTIONS = [[5, 6, 7, 10 + i] for i in range(32)]
# So hot that the noise alone decides.
COIN = {"max_tokens": 1, "allowed_token_ids": [20, 21], "temperature": 1e6}


def sampled(max_tokens=12, **fields):
    return greedy(max_tokens, temperature=1, **fields)


def tokens_of(output):
    return list(output.outputs[0].token_ids)


@pytest.mark.parametrize(("field", "low", "high"), [("seed", 0.05, 0.13), ("noise_key", 0.4, 0.6)])
def test_prompts_under_one_seed_are_independent_and_under_one_key_are_not(llm, field, low, high):
    """The share of heads among 32 fair coins has a deviation of 0.088."""

    def share_of_heads(value):
        outputs = llm.generate(QUESTIONS, SamplingParams(**COIN, **{field: value}), use_tqdm=False)
        return statistics.fmean(tokens_of(output) == [20] for output in outputs)

    assert low < statistics.stdev(map(share_of_heads, range(24))) < high


@pytest.mark.parametrize("seed", [None, 0, -(2**63), 2**64 - 1])
def test_the_reported_seed_and_the_reported_key_each_give_the_answer_again(llm, seed):
    first = run(llm, "a", sampled(n=2, seed=seed))
    by_key = run(llm, "a", sampled(n=2, noise_key=first.noise_key))
    assert answer(by_key) == answer(run(llm, "a", sampled(n=2, seed=first.seed))) == answer(first)
    assert 0 <= first.noise_key < 2**53 and (by_key.seed, by_key.noise_key) == (
        None,
        first.noise_key,
    )


def test_seeds_that_differ_only_in_high_bits_give_other_keys(llm):
    assert len({run(llm, "a", sampled(1, seed=high << 53)).noise_key for high in range(4)}) == 4


def test_the_key_covers_the_pixels(folders):
    with LLM(folders["idefics3"]) as llm:
        prompts = [seeing("idefics3", "See", picture(18, 18, seed)) for seed in (0, 0, 1)]
        a, again, b = llm.generate(prompts, sampled(1, seed=1), use_tqdm=False)
    assert (
        a.prompt_token_ids == b.prompt_token_ids and a.noise_key == again.noise_key != b.noise_key
    )


@pytest.mark.parametrize("offset", [None, 3])
def test_a_prompt_with_the_first_tokens_of_its_answer_gives_the_rest(llm, offset):
    prompt = random_tokens(9)
    whole = run(llm, prompt, sampled(seed=1, noise_offset=offset))
    params = sampled(7, noise_key=whole.noise_key, noise_offset=offset and offset + 5)
    [rest] = run(llm, prompt + tokens_of(whole)[:5], params).outputs
    assert (rest.token_ids, rest.logprobs) == (tokens_of(whole)[5:], whole.outputs[0].logprobs[5:])


def test_an_offset_pairs_prompts_of_different_lengths(llm):
    def both(**fields):
        params = SamplingParams(**COIN | {"max_tokens": 40}, noise_key=3, **fields)
        return list(map(tokens_of, llm.generate([[5, 6], [7, 8, 9]], params, use_tqdm=False)))

    paired, (short, long) = both(noise_offset=0), both()
    assert paired[0] == paired[1] and short != long and short[1:] == long[:-1]
    assert both(noise_offset=2)[1] == short


def test_a_greedy_answer_ignores_the_noise(llm):
    assert answer(run(llm, "a", greedy(seed=1))) == answer(run(llm, "a", greedy(noise_key=2)))


def test_the_engines_count_of_prompts_is_bounded_and_never_repeats_a_key(tiny, monkeypatch):
    monkeypatch.setattr(seeds, "MAX_COUNTED_PROMPTS", 3)
    with LLM(tiny, seed=0) as llm:
        outputs = llm.generate(list("aabcdeabcdea"), sampled(1), use_tqdm=False)
        assert len(llm.engine.intake.seeds._counts) <= 3
    assert len({output.noise_key for output in outputs}) == 12
