"""Whole models: their expected outputs in float32, and their bits under each scheduling feature.

The interpreter takes about 0.1 s a layer, so without a GPU there are fewer cases and tokens.
"""

import functools
import json

import numpy as np
import pytest
from support.checkpoints import LOOPED, ORDINARY, TINY, write_model
from support.cuda import NATIVE
from support.cuda.devices import backend_of, watch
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
from support.marks import full_except
from support.oracle import Oracle
from support.reference import generate_with_transformers

from samebits import LLM

FEW = {"nanbeige-1", "ouro-2", "ouro-3", "huginn-2"}
EXPECTED = [
    pytest.param(family, case, id=f"{family}-{i}")
    for family in LOOPED
    for i, case in enumerate(json.loads((TINY / family / "expected.json").read_text()))
    if NATIVE or f"{family}-{i}" in FEW
]


def cuda(folder, **options):
    return LLM(folder, device="cuda", max_model_len=128, **options)


def assert_continues(llm, prompt, tokens, logprobs, error):
    """Check a continuation's logprobs.

    Without a GPU, all but the last two tokens are scored as prompt, in one step.
    """
    given = 0 if NATIVE else max(len(tokens) - 2, 0)
    output = run(llm, prompt + tokens[:given], greedy(len(tokens) - given, prompt_logprobs=0))
    [choice] = output.outputs
    assert choice.token_ids == tokens[given:]
    found = chosen_logprobs(output.prompt_logprobs + choice.logprobs, prompt + tokens)
    assert found[-len(logprobs) :] == pytest.approx(logprobs, abs=error)


@pytest.mark.parametrize(("family", "case"), EXPECTED)
@pytest.mark.full
def test_looped_models_give_their_expected_outputs(family, case):
    options = {"initial_state": "zeros", "kv_cache_dtype": "float32", "max_num_batched_tokens": 128}
    llm = cuda(TINY / family, num_loops=case.get("loops"), **options)
    prompt, tokens = case["prompt_token_ids"], case["greedy_token_ids"]
    logprobs = case["greedy_logprobs"]
    if "loops" in case:
        assert_continues(llm, prompt, tokens, case["prompt_logprobs"] + logprobs, 1e-3)
        return
    count, seen = len(tokens) if NATIVE else 5, watch(backend_of(llm))
    exits = {name: case[name] for name in ("exit_threshold", "min_loops")}
    [choice] = run(llm, prompt, greedy(count, **exits)).outputs
    assert (choice.token_ids, choice.exit_loops) == (tokens[:count], case["exit_loops"][:count])
    found = chosen_logprobs(choice.logprobs, choice.token_ids)
    assert found == pytest.approx(logprobs[:count], abs=1e-3)
    assert seen["repeat_layers"] > 0


def test_windows_follow_transformers_and_keep_their_bits(folders):
    folder, prompt = folders["ministral"], random_tokens(40)
    whole = cuda(folder, kv_cache_dtype="float32", max_num_batched_tokens=64)
    assert_continues(whole, prompt, *generate_with_transformers(folder, prompt, 2), 1e-3)
    chunked = cuda(folder, kv_cache_dtype="float32", max_num_batched_tokens=17, block_size=4)
    poison_new_blocks(chunked)
    assert answer(run(chunked, prompt, greedy(1))) == answer(run(whole, prompt, greedy(1)))


@pytest.mark.parametrize("family", ORDINARY if NATIVE else ["llama"])
@pytest.mark.parametrize(
    ("stored", "cached", "error"), [(np.float32, "float32", 1e-4), (np.float16, "auto", 3e-2)]
)
def test_ordinary_models_follow_the_oracle(tmp_path, family, stored, cached, error):
    folder, prompt = write_model(tmp_path, family, stored), random_tokens(70)
    tokens, logprobs, _ = Oracle(folder).generate(prompt, 6)
    llm = cuda(folder, kv_cache_dtype=cached, max_num_batched_tokens=128)
    assert_continues(llm, prompt, tokens, logprobs, error)


class Case:
    """Two requests, and what each gets alone, in the 16-bit type."""

    def __init__(self, family, folder):
        self.family, self.folder = family, folder
        exits = {"exit_threshold": 0.3} if family == "ouro" else {}
        self.requests = {
            "first": (random_tokens(9), greedy(12 if NATIVE else 4, prompt_logprobs=1, **exits)),
            "second": (random_tokens(5, 1), greedy(2, temperature=1, top_p=0.9, seed=0)),
        }

    def llm(self, **options):
        loops = None if NATIVE else {"ouro": 3, "huginn": 2}.get(self.family)
        llm = cuda(self.folder, num_loops=loops, block_size=4, **options)
        poison_new_blocks(llm)
        return llm

    @functools.cached_property
    def alone(self):
        llm = self.llm(enable_chunked_prefill=False, enable_prefix_caching=False)
        return {name: run(llm, *request) for name, request in self.requests.items()}

    def add(self, llm, name, priority=0):
        prompt, params = self.requests[name]
        llm.engine.add_request(name, ids(prompt), params, priority)

    def finish(self, llm):
        outputs, steps = drain(llm.engine)
        assert outputs and all(answer(x) == answer(self.alone[name]) for name, x in outputs.items())
        assert_nothing_leaked(llm)
        return outputs, steps


@pytest.fixture(scope="module", params=full_except(["llama", *LOOPED], "llama", "ouro"))
def case(request, folders):
    return Case(request.param, folders[request.param])


def test_chunking_and_batching(case):
    llm = case.llm(max_num_batched_tokens=8, long_prefill_token_threshold=5)
    case.add(llm, "first"), case.add(llm, "second")
    outputs, steps = case.finish(llm)
    assert [step.grants for step in steps[:3]] == [
        {"first": 5, "second": 3},
        {"first": 4, "second": 2},
        {"first": 1, "second": 1},
    ]
    depths = outputs["first"].outputs[0].exit_loops
    assert (min(depths[:3]) < depths[0]) == (case.family == "ouro")


@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.full
def test_preemption(case, mode):
    options = {"scheduling_policy": "priority", "max_num_seqs": 1, "max_num_batched_tokens": 16}
    llm = case.llm(preemption_mode=mode, enable_prefix_caching=False, **options)
    case.add(llm, "first", priority=1)
    for _ in range(3):
        llm.engine.step()
    llm.engine.add_request("urgent", ids([7]), greedy(1))
    assert [x.request_id for x in llm.engine.step()] == ["urgent"]
    assert llm.engine.last_step.preempted == ["first"]
    _, steps = case.finish(llm)
    left = case.requests["first"][1].max_tokens - 3
    assert granted(steps, "first") == left + (11 if mode == "recompute" else 0)


def test_speculation(case, folders):
    method = {
        "llama": {"model": case.folder},
        "nanbeige": {"method": "self"},
        "ouro": {"model": folders["llama"]},
        "huginn": {"method": "self"},
    }[case.family]
    drafts = method | {"num_speculative_tokens": 2, "adaptive": False}
    llm = case.llm(speculative_config=drafts, max_num_batched_tokens=16)
    case.add(llm, "first")
    _, steps = case.finish(llm)
    drafted, accepted = sum(x.drafted for x in steps), sum(x.accepted for x in steps)
    assert drafted >= 2
    if case.family == "llama":  # it drafts for itself
        assert accepted == drafted
    if case.family == "ouro":  # a stranger drafts for it
        assert accepted < drafted
