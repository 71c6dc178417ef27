"""Processed logprobs and sampling masks, against transformers' own processors."""

import pytest
import torch
import transformers as hf
from support.driving import answer, drain, greedy, ids, random_tokens, run
from support.reference import open_reference

from samebits import LLM

PROMPT = random_tokens(9)
PROCESSED = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
WARM = hf.TemperatureLogitsWarper(0.7)


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({}, [WARM]),
        ({"top_k": 6}, [WARM, hf.TopKLogitsWarper(6)]),
        ({"top_p": 0.5}, [WARM, hf.TopPLogitsWarper(0.5)]),
        ({"min_p": 0.1}, [WARM, hf.MinPLogitsWarper(0.1)]),
        ({"repetition_penalty": 1.5}, [hf.RepetitionPenaltyLogitsProcessor(1.5), WARM]),
        ({"temperature": 0}, []),
    ],
)
@torch.no_grad()
def test_they_are_of_the_distribution_that_was_sampled(tiny, options, processors):
    params = greedy(
        **{"temperature": 0.7, "seed": 0, "logprobs": 3, "prompt_logprobs": 0} | options
    )
    output = run(LLM(tiny, kv_cache_dtype="float32", **PROCESSED), PROMPT, params)
    raw = run(LLM(tiny, kv_cache_dtype="float32"), PROMPT, params)
    [choice], tokens = output.outputs, torch.tensor([PROMPT + output.outputs[0].token_ids])
    assert choice.token_ids == raw.outputs[0].token_ids and not raw.outputs[0].sampling_mask
    assert output.prompt_logprobs == raw.prompt_logprobs
    assert bool(choice.sampling_mask) == bool(options.keys() & {"top_k", "top_p", "min_p"})
    logits = open_reference(tiny)(tokens).logits
    for index, entries in enumerate(choice.logprobs):
        known = len(PROMPT) + index
        [row] = hf.LogitsProcessorList(processors)(tokens[:, :known], logits[:, known - 1])
        for token, entry in entries.items():
            assert entry.logprob == pytest.approx(row.log_softmax(0)[token].item(), abs=1e-3)
        if choice.sampling_mask:
            assert choice.sampling_mask.token_ids[index] == row.isfinite().nonzero()[:, 0].tolist()


def test_no_schedule_changes_them(tiny):
    params = greedy(30, temperature=0.7, top_p=0.7, seed=0, allowed_token_ids=[70, 71, 72])
    alone = run(LLM(tiny, **PROCESSED), PROMPT, params)
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 3}
    drafts["adaptive"] = False
    llm = LLM(tiny, **PROCESSED, max_num_batched_tokens=7, speculative_config=drafts)
    llm.engine.add_request("other", ids(PROMPT), greedy())
    llm.engine.add_request("own", ids(PROMPT), params)
    outputs, steps = drain(llm.engine)
    assert sum(x.drafted for x in steps) > sum(x.accepted for x in steps) > 0
    assert answer(outputs["own"]) == answer(alone)
    assert outputs["own"].outputs[0].sampling_mask == alone.outputs[0].sampling_mask
