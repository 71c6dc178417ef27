"""Qualifies every family for every scheduling feature, under both KV layouts.

Expected values come from transformers or the dense oracle. Between schedules they are then exact.
"""

import functools
import shutil
from itertools import product

import numpy as np
import pytest
from support.checkpoints import LOOPED, ORDINARY, edit_tensors, read_tensors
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
from support.families import CONFIGS, HAS_STATES, LOOPS
from support.oracle import Oracle
from support.reference import generate_with_transformers

from samebits import LLM

PROMPT, COUNT = random_tokens(23), 12
SHALLOW = {
    "nanbeige": {"max_loops": 1},
    "ouro": {"exit_threshold": 0.6},
    "huginn": {"max_loops": 3},
}
CASES = [(family, "last_exited", "full") for family in [*ORDINARY, *CONFIGS]] + [
    (family, layout, depth)
    for family in LOOPED
    for layout in ("last_exited", "shared")
    for depth in ("full", "early")
]


EACH_KIND_OF_CACHE = [
    *(
        (family, "last_exited", "full")
        for family in ("llama", "gemma4", "mistral_windowed", "qwen3_5")
    ),
    ("ouro", "last_exited", "early"),
    ("huginn", "shared", "early"),
]


class Case:
    def __init__(self, family, folder, layout, exits):
        self.family, self.folder, self.layout, self.exits = family, folder, layout, exits
        self.params = greedy(COUNT, **exits)

    def llm(self, **options):
        llm = LLM(
            self.folder, kv_layout=self.layout, kv_cache_dtype="float32", block_size=4, **options
        )
        poison_new_blocks(llm)
        return llm

    @functools.cached_property
    def alone(self):
        return run(
            self.llm(enable_chunked_prefill=False, enable_prefix_caching=False), PROMPT, self.params
        )

    @functools.cached_property
    def expected(self):
        if self.family in CONFIGS:
            depths = [LOOPS.get(self.family, 1)] * COUNT
            return *generate_with_transformers(self.folder, PROMPT, COUNT), depths
        model = self.llm().engine.parts.executor.runner.model  # Huginn's noise is an input

        def start(position):
            return model.initial_state(np.array([position]), noise=True)[0][0]

        return Oracle(self.folder, self.layout, start).generate(PROMPT, COUNT, **self.exits)

    def check(self, output):
        (tokens, logprobs, depths), [choice] = self.expected, output.outputs
        assert (choice.token_ids, choice.exit_loops) == (tokens, depths)
        assert chosen_logprobs(choice.logprobs, tokens) == pytest.approx(logprobs, abs=1e-3)
        assert answer(output) == answer(self.alone)


def marked(case):
    return pytest.param(case, marks=pytest.mark.slow if case[0] in CONFIGS else ())


@functools.cache
def case_of(folder, family, layout, depth):
    return Case(family, folder, layout, SHALLOW[family] if depth == "early" else {})


@pytest.fixture(params=list(map(marked, CASES)), ids="-".join)
def case(request, folders):
    return case_of(folders[request.param[0]], *request.param)


def grid(*points):
    """Every case at every point. `make test` takes all the points for one family of each kind of
    cache, and one point, by turns, for each other case.
    """
    params = []
    for place, case in enumerate(CASES):
        for nth, point in enumerate(points):
            is_due = case in EACH_KIND_OF_CACHE or nth == place % len(points)
            marks = marked(case).marks if is_due else pytest.mark.full
            params.append(pytest.param(case, point, marks=marks, id="-".join([*case, str(point)])))
    return pytest.mark.parametrize(("case", "point"), params, indirect=["case"])


def test_layout_against_the_oracle(case):
    case.check(case.alone)
    depths = case.alone.outputs[0].exit_loops
    assert (min(depths) < depths[0]) == bool(case.exits)


@grid(2, 3, 4)
def test_chunked_prefill(case, point):
    chunk = point
    engine = case.llm(max_num_batched_tokens=chunk).engine
    engine.add_request("a", ids(PROMPT), case.params)
    outputs, steps = drain(engine)
    assert [step.grants["a"] for step in steps[: 23 // chunk + 1]] == [chunk] * (23 // chunk) + [
        23 % chunk
    ]
    case.check(outputs["a"])


@grid(*map(" ".join, product(("recompute", "swap"), ("slots", "blocks"), ("prefill", "decode"))))
def test_priority_preemption(case, point):
    mode, lacking, phase = point.split()
    wait, computed = (2, 14) if phase == "prefill" else (10, 29)
    blocks = 4 if case.family == "mistral_windowed" else 10
    short_of = {"max_num_seqs": 1} if lacking == "slots" else {"num_blocks": blocks}
    options = {"scheduling_policy": "priority", "preemption_mode": mode, **short_of}
    llm = case.llm(max_num_batched_tokens=7, enable_prefix_caching=False, **options)
    llm.engine.add_request("slow", ids(PROMPT), case.params, priority=5)
    for _ in range(wait):
        llm.engine.step()
    llm.engine.add_request("urgent", ids(random_tokens(30, seed=1)), greedy(3), priority=1)
    outputs, steps = drain(llm.engine)
    assert steps[0].preempted == ["slow"] and list(outputs) == ["urgent", "slow"]
    assert [list(step.grants) for step in steps[:7]] == [["urgent"]] * 7
    assert granted(steps, "slow") == 23 + COUNT - 1 - (computed if mode == "swap" else 0)
    case.check(outputs["slow"])
    assert_nothing_leaked(llm)


def test_prefix_caching(case):
    llm = case.llm()
    assert run(llm, PROMPT[:14] + [5] * 13, case.params).num_cached_tokens == 0
    # A hybrid has no state at the junction yet.
    for cached in (0 if case.family in HAS_STATES else 12, 20):
        output = run(llm, PROMPT, case.params)
        assert output.num_cached_tokens == cached
        case.check(output)


def test_a_later_turn_reuses_output_only_as_far_as_it_ran_the_full_depth(case):
    llm = case.llm()
    [first] = run(llm, PROMPT, case.params).outputs
    full = next((j for j, x in enumerate(first.exit_loops) if x < first.exit_loops[0]), COUNT)
    prompt = PROMPT + first.token_ids + [7, 8]
    warm = run(llm, prompt, case.params)
    assert warm.num_cached_tokens == (23 + full - 1) // 4 * 4
    assert answer(warm) == answer(run(case.llm(enable_prefix_caching=False), prompt, case.params))


@pytest.mark.parametrize("method", ["ngram", "draft_model", "quantized"])
@pytest.mark.parametrize(
    "case", [marked(x) for x in CASES if x[1] != "shared"], ids="-".join, indirect=True
)
def test_speculation(case, method):
    own = {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": case.folder}}.get(method, {})
    drafts = {"method": method, "num_speculative_tokens": 3, "adaptive": False} | own
    params = greedy(40, **case.exits)
    engine = case.llm(speculative_config=drafts).engine
    engine.add_request("a", ids(PROMPT), params)
    outputs, steps = drain(engine)
    assert sum(step.drafted for step in steps)
    assert answer(outputs["a"]) == answer(run(case.llm(), PROMPT, params))


@pytest.mark.parametrize("family", [*ORDINARY, *LOOPED, *CONFIGS])
def test_quantisation_stays_near_the_model_and_keeps_its_bits(folders, family, tmp_path):
    def table_of(output):
        positions = output.prompt_logprobs[1:]
        return np.array([[x[token].logprob for token in sorted(x)] for x in positions])

    params, fingerprints, logprobs = greedy(4, prompt_logprobs=-1), set(), {}
    for kind in (None, "int8", "int4"):
        llm = LLM(folders[family], quantization=kind, max_num_batched_tokens=64)
        chunked = LLM(folders[family], quantization=kind, max_num_batched_tokens=3, threads=3)
        output = run(llm, PROMPT, params)
        assert answer(run(chunked, PROMPT, params)) == answer(output)
        fingerprints.add(llm.fingerprint)
        logprobs[kind] = table_of(output)
    # Over the whole vocabulary, at the median position. Unrelated logits would give 1.41.
    plain = logprobs[None]
    errors = {kind: np.median((x - plain).std(1) / plain.std(1)) for kind, x in logprobs.items()}
    int8, int4 = (0.12, 0.7) if "gemma4" in family else (0.05, 0.56)  # its scores are unscaled
    if family in ("dory", "inkling2_loop", "glm5_next"):
        # These random models magnify any change, so int8 is held to a small noise on the weights.
        noisy = shutil.copytree(folders[family], tmp_path / "noisy")
        random, tensors = np.random.default_rng(0), read_tensors(noisy)
        edit_tensors(
            noisy,
            {k: (x * random.normal(1, 0.01, x.shape)).astype("f") for k, x in tensors.items()},
        )
        by_noise = np.median(
            (table_of(run(LLM(noisy), PROMPT, params)) - plain).std(1) / plain.std(1)
        )
        assert 0 < errors["int8"] < min(1.5 * by_noise, errors["int4"])
    else:
        assert 0 < errors["int8"] < int8 and 4 * errors["int8"] < errors["int4"] < int4
    assert len(fingerprints) == 3
