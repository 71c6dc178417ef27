"""HRM-Text, whose prompt attends both ways, and what the newer looped families refuse."""

import pytest
import torch
from support.disk import cached
from support.driving import answer, chosen_logprobs, drain, greedy, ids, random_tokens, run
from support.families import save_family
from support.reference import open_reference

from samebits import LLM

PROMPT, PARAMS = random_tokens(23), greedy(14)


@pytest.fixture(scope="module")
def hrm(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hrm"), "hrm_text", prefix_lm=True)


def engine(folder, **options):
    return LLM(folder, kv_cache_dtype="float32", block_size=4, max_model_len=64, **options)


@pytest.fixture(scope="module")
def alone(hrm):
    return run(engine(hrm, enable_prefix_caching=False), PROMPT, PARAMS)


@torch.no_grad()
def test_like_transformers(hrm, alone):
    [choice], model = alone.outputs, open_reference(hrm)
    tokens, ours = (
        torch.tensor([PROMPT + choice.token_ids]),
        chosen_logprobs(choice.logprobs, choice.token_ids),
    )

    def error(prefix):
        logits = model(tokens, token_type_ids=(torch.arange(37)[None] < prefix).long()).logits
        theirs = logits[0, 22:-1].log_softmax(-1)[range(14), choice.token_ids]
        return (theirs - torch.tensor(ours)).abs().max()

    assert error(23) < 1e-4 < 0.01 < error(0)


def test_only_the_same_whole_prompt_is_a_hit(hrm, alone, tmp_path):
    llm = engine(hrm)
    said = run(llm, PROMPT, PARAMS).outputs[0].token_ids
    again = run(llm, PROMPT, PARAMS)
    assert again.num_cached_tokens == 20 and answer(again) == answer(alone)
    for other in (PROMPT[:-1], PROMPT + said):
        assert run(llm, other, PARAMS).num_cached_tokens == 0
    assert [cached(hrm, tmp_path, PROMPT, PARAMS) for _ in range(2)] == [0, 20]


@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.parametrize("caches", [False, True])
def test_the_prompts_length_survives_preemption(hrm, alone, mode, caches):
    options = {"scheduling_policy": "priority", "preemption_mode": mode, "max_num_seqs": 1}
    llm = engine(hrm, enable_prefix_caching=caches, max_num_batched_tokens=7, **options)
    llm.engine.add_request("slow", ids(PROMPT), PARAMS, priority=5)
    for _ in range(6):
        llm.engine.step()
    llm.engine.add_request("urgent", ids(random_tokens(30, seed=1)), greedy(3), priority=1)
    outputs, steps = drain(llm.engine)
    assert steps[0].preempted == ["slow"] and answer(outputs["slow"]) == answer(alone)


@pytest.mark.parametrize("method", ["self", "quantized"])
def test_drafts_and_other_prompts_in_the_batch(hrm, alone, method):
    drafts = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    llm = engine(hrm, speculative_config=drafts)
    for name, prompt in (("a", PROMPT[:9]), ("b", PROMPT), ("c", random_tokens(40, seed=1))):
        llm.engine.add_request(name, ids(prompt), PARAMS)
    outputs, steps = drain(llm.engine)
    assert sum(step.drafted for step in steps) and answer(outputs["b"]) == answer(alone)


@pytest.mark.parametrize("family", ["dory", "hrm_text"])
def test_fewer_loops_are_exact_under_chunks_and_self_drafts(folders, family):
    params = greedy(14, max_loops=2)
    expected = run(engine(folders[family]), PROMPT, params)
    assert expected.outputs[0].exit_loops == [3, *[2] * 13]
    drafts = {"method": "self", "draft_loops": 1, "adaptive": False, "num_speculative_tokens": 3}
    llm = engine(folders[family], speculative_config=drafts, max_num_batched_tokens=5)
    assert answer(run(llm, PROMPT, params)) == answer(expected)


@pytest.mark.parametrize(
    ("family", "options", "params", "reason"),
    [
        ("hrm", {}, {"prompt_logprobs": 0}, "would see ahead"),
        ("hrm", {"kv_layout": "shared"}, {}, "prompt attends both ways"),
        ("inkling2_loop", {}, {"max_loops": 2}, "max_loops must be 3, since each"),
        ("inkling2_loop", {"kv_layout": "shared"}, {}, "keeps a recurrent state"),
        ("inkling2_loop", {"speculative_config": {"method": "self"}}, {}, "a recurrent state"),
        ("deepseek_v3", {"kv_cache_dtype": "int8"}, {}, "caches latents or pools"),
        ("dory", {"hf_overrides": {"recurrent_kv_cache_mode": "last_loop"}}, {}, "how a prompt is"),
    ],
    ids=str,
)
def test_what_cannot_compose_is_refused(folders, hrm, family, options, params, reason):
    with pytest.raises(ValueError, match=reason):
        run(LLM(hrm if family == "hrm" else folders[family], **options), PROMPT, greedy(**params))
