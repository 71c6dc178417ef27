"""What generation_config.json asks for is obeyed, or refused by name."""

import pytest
import torch
from support.checkpoints import EOS, edit_json
from support.driving import answer, greedy, random_tokens, run
from support.gguf_files import converted, rewrite
from support.reference import open_reference
from support.training import Rollouts, lists

from samebits import LLM
from samebits.torch import Policy

PROMPT = random_tokens(9)


def tokens_of(llm, params=None, prompt=PROMPT):
    return run(llm, prompt, params).outputs[0].token_ids


@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids", "min_new_tokens"])
def test_settings_act_as_in_transformers(llm, copy, key):
    usual = tokens_of(llm, greedy())
    settings = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": [EOS, usual[4]]}
    settings[key] = {"suppress_tokens": usual[:2], "bad_words_ids": [usual[1:3]]}.get(key, 7)
    edit_json(copy / "generation_config.json", **settings)
    expected = open_reference(copy).generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
    assert tokens_of(LLM(copy)) == expected != usual[:5]
    assert tokens_of(LLM(copy, generation_config="vllm"), greedy()) == usual


def test_a_ban_holds_under_any_parameters_and_moves_no_raw_logprob(llm, copy):
    before = run(llm, PROMPT, greedy(1, prompt_logprobs=1))
    [best] = before.outputs[0].token_ids
    edit_json(copy / "generation_config.json", suppress_tokens=[best, 10**6])
    after = run(LLM(copy), PROMPT, greedy(1, prompt_logprobs=1))
    assert after.outputs[0].token_ids != [best] and answer(after)[1] == answer(before)[1]
    assert after.outputs[0].logprobs[0] == before.outputs[0].logprobs[0]


def test_a_policy_leaves_suppressed_tokens_out_as_the_sampler_does(copy):
    edit_json(copy / "generation_config.json", suppress_tokens=list(range(5, 100)))
    llm = LLM(copy, logprobs_mode="processed_logprobs")
    rollouts = Rollouts(llm)
    assert lists(rollouts.scored_by(Policy(llm))) == rollouts.logprobs


def test_a_gguf_files_suppressed_tokens(tmp_path):
    [best] = tokens_of(LLM(path := converted("llama", tmp_path)), greedy(1), [5])
    banning = rewrite(
        path, tmp_path / "ban.gguf", metadata={"tokenizer.ggml.suppress_tokens": [best]}
    )
    assert tokens_of(LLM(banning), greedy(1), [5]) != [best]


def test_stop_strings_are_a_default_and_a_default_minimum_yields_to_the_limit(copy):
    edit_json(copy / "generation_config.json", stop_strings=["END"], min_new_tokens=100)
    params = LLM(copy).get_default_sampling_params()
    assert (params.stop, params.min_tokens, params.max_tokens) == (["END"], 16, 16)


@pytest.mark.parametrize(
    "setting", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"begin_suppress_tokens": [5]}]
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_any_other_is_refused_with_the_way_out(copy, file, setting):
    edit_json(copy / file, min_length=0, typical_p=1.0, bad_words_ids=None, **setting)
    with pytest.raises(
        ValueError, match=rf'sets {next(iter(setting))}, .*generation_config="vllm"'
    ):
        LLM(copy)
    assert LLM(copy, generation_config="vllm").engine.info.defaults == {}
    assert not LLM(copy, runner="pooling").engine.info.generates
