"""Prompt logprobs from the prefix cache, against those of an engine that has none."""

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
from support.schedules.driver import lone_engine
from support.training import write_adapter

from samebits import LLM, SamplingParams

SHOTS = random_tokens(41)
KINDS = ["llama", "mistral_windowed", "gemma4", "qwen3_5", "ouro", "huginn"]


def scoring(top=2, **others):
    return greedy(1, prompt_logprobs=top, **others)


def hit(llm, folder, prompt, params, **options):
    output = run(llm, prompt, params, **options)
    assert answer(output) == answer(run(lone_engine(folder), prompt, params, **options))
    return output.num_cached_tokens


@pytest.mark.parametrize("budget", [7, 512])
@pytest.mark.parametrize("family", KINDS)
def test_the_choices_of_one_batch_share_their_shots_and_question(folders, family, budget):
    llm = LLM(folders[family], block_size=4, max_num_batched_tokens=budget)
    poison_new_blocks(llm)
    prompts = [[*SHOTS, *random_tokens(8, 1 + q), 10 + c, 9] for q in range(2) for c in range(3)]
    for name, prompt in enumerate(prompts):
        llm.engine.add_request(str(name), ids(prompt), scoring())
    outputs, steps = drain(llm.engine)
    cached = [outputs[str(name)].num_cached_tokens for name in range(6)]
    assert cached == [0, 48, 48, 40, 48, 48] or family == "qwen3_5"
    assert cached[1:3] == cached[4:] == [48, 48]
    for name, prompt in enumerate(prompts):
        assert granted(steps, str(name)) == len(prompt) - cached[name]
        alone = run(lone_engine(folders[family]), prompt, scoring())
        assert answer(outputs[str(name)]) == answer(alone)
    assert_nothing_leaked(llm)


def test_a_block_serves_only_as_many_of_the_best_tokens_as_it_has(llm, tiny):
    assert hit(llm, tiny, SHOTS, greedy(1)) == 0
    found = [hit(llm, tiny, SHOTS, scoring(top)) for top in (1, 1, 0, 3, 2, -1, -1)]
    assert found == [0, 40, 40, 0, 40, 0, 0]
    assert hit(llm, tiny, SHOTS[:40], scoring(n=2)) == 36
    llm.reset_prefix_cache()
    assert hit(llm, tiny, SHOTS, greedy(1)) == hit(llm, tiny, SHOTS, scoring()) == 0


def test_salts_and_adapters_have_scores_of_their_own(llm, tiny, tmp_path):
    adapted, salted = (
        {"lora_request": write_adapter(tmp_path, tiny)},
        ids(SHOTS) | {"cache_salt": "x"},
    )
    for cached in (0, 40):
        assert hit(llm, tiny, SHOTS, scoring()) == cached
        assert hit(llm, tiny, salted, scoring()) == cached
        assert hit(llm, tiny, SHOTS, scoring(), **adapted) == cached


def test_a_step_that_fails_after_a_hit_loses_no_score(llm, tiny, monkeypatch):
    run(llm, SHOTS, scoring())
    prompt = [*SHOTS, *random_tokens(9, 1)]
    llm.engine.add_request("a", ids(prompt), scoring())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm.engine.parts.executor._reader, "_sample", lambda *_: 1 / 0)
        llm.engine.step()
    output = drain(llm.engine)[0]["a"]
    assert output.num_cached_tokens == 40
    assert answer(output) == answer(run(lone_engine(tiny), prompt, scoring()))


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_scores_outlast_a_restart(folders, family, tmp_path):
    for cached in (0, 40):
        with LLM(folders[family], block_size=4, kv_cache_dir=tmp_path) as llm:
            assert hit(llm, folders[family], [*SHOTS, cached], scoring()) == cached


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_listed_tokens_have_the_logprobs_and_ranks_of_the_whole_vocabulary(tiny, mode):
    llm, listed = LLM(tiny, max_logprobs=-1, logprobs_mode=mode), [11, 4, 200]
    sampled = {"temperature": 0.7, "seed": 3, "logit_bias": {4: 2}, "max_tokens": 6}
    [whole] = run(llm, SHOTS, SamplingParams(logprobs=-1, **sampled)).outputs
    params = SamplingParams(logprob_token_ids=listed, **sampled)
    [some] = llm.generate([SHOTS[:5], SHOTS], params, use_tqdm=False)[1].outputs
    assert some.logprobs == [
        {token: entries[token] for token in (chosen, *listed)}
        for chosen, entries in zip(whole.token_ids, whole.logprobs, strict=True)
    ]
