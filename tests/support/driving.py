"""Runs requests and reduces their outputs to what the promise covers."""

import copy
import re
from functools import partial

import numpy as np
import pytest

from samebits import LLM, PoolingParams, PoolingRequestOutput, SamplingParams


def ids(tokens):
    return {"prompt_token_ids": [int(token) for token in tokens]}


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(5, 260, length).tolist()


def greedy(max_tokens=8, **options):
    defaults = {"temperature": 0, "ignore_eos": True, "logprobs": 2}
    return SamplingParams(max_tokens=max_tokens, **defaults | options)


def run(llm, prompt, params, **options):
    method = llm.encode if isinstance(params, PoolingParams) else llm.generate
    [output] = method(
        prompt if isinstance(prompt, str | dict) else ids(prompt), params, use_tqdm=False, **options
    )
    return output


def answer(output):
    """Logprobs are floats that came from float32, so == compares their bits."""
    if isinstance(output, PoolingRequestOutput):
        return output.error, output.outputs.data.tolist()
    choices = [
        (
            *(x.index, list(x.token_ids), x.text, x.logprobs and list(x.logprobs)),
            *(x.cumulative_logprob, x.finish_reason, x.stop_reason, list(x.exit_loops)),
        )
        for x in output.outputs
    ]
    return choices, output.prompt_logprobs and list(output.prompt_logprobs)


def chosen_logprobs(entries, tokens):
    return [entry[token].logprob for entry, token in zip(entries, tokens, strict=True) if entry]


def drain(engine):
    """Step to the end. Returns the last outputs, in order of finishing, and each step's record."""
    outputs, steps = {}, []
    while engine.has_unfinished_requests():
        outputs |= {x.request_id: x for x in engine.step() if x.finished}
        steps.append(engine.last_step)
        assert len(steps) < 5000, "no progress"
    return outputs, steps


def least_bytes(model, **options):
    """The least `weights_memory_bytes` that a model takes."""
    with pytest.raises(ValueError, match="only experts and large embedding tables") as refusal:
        LLM(model, weights_memory_bytes=1, **options)
    return int(re.search(r"at least (\d+)", str(refusal.value))[1])


def draft_runner_of(llm):
    return llm.engine.parts.executor.drafter.drafters[-1]._runner


def granted(steps, request_id):
    return sum(step.grants.get(request_id, 0) for step in steps)


def fill_with_nan(backend, states, slots, width):
    states[list(slots)] = backend.upload(np.full((len(slots), width), np.nan))


def poison_new_blocks(llm):
    """Fill each block and state with NaN as it is allocated, so that reading a stale one shows."""
    runner, tables = llm.engine.parts.executor.runner, llm.engine.parts.scheduler.tables
    caches = runner.caches.kv

    def poisoning_state(allocate, own):
        fill_with_nan(own.backend, own.caches.states, [slot := allocate()], own.trace.state_size)
        return slot

    if group := tables.states:
        group.pool.allocate = partial(poisoning_state, group.pool.allocate, runner)
    if group := tables.draft_states:
        drafting = draft_runner_of(llm)
        group.pool.allocate = partial(poisoning_state, group.pool.allocate, drafting)

    def poisoning(allocate, window):
        block = allocate()
        for group, cache in caches.items():
            if group.window == window:
                nan = -1 if cache.spec.dtype == np.int8 else np.nan  # those bytes are a NaN scale
                cache.write([block], np.full_like(cache.read([block]), nan))
        return block

    for group in tables.groups:
        group.pool.allocate = partial(poisoning, group.pool.allocate, group.window)


def assert_nothing_leaked(llm):
    scheduler = llm.engine.parts.scheduler
    assert not scheduler.running and not scheduler.tables.usage
    for group in scheduler.tables.state_groups:
        pool = group.pool
        slots = [*pool._keyless, *pool._evictable, *copy.copy(pool._never_used)]
        assert sorted(slots) == list(range(pool.size)) and not group._provisional
    assert not llm.engine.requests.by_id and not llm.engine.requests.choices
    if scheduler.swap:
        assert not scheduler.swap.snapshots and scheduler.swap.bytes == 0


def assert_follows(tokens, probabilities):
    """A chi-square test, four deviations wide, with the rare tokens pooled."""
    counts, expected = (
        np.bincount(tokens, minlength=len(probabilities)),
        probabilities * len(tokens),
    )
    assert not counts[expected == 0].any()
    common = expected >= 5
    counts, expected = (np.r_[x[common], x[~common].sum()] for x in (counts, expected))
    chi_square = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert chi_square < len(counts) + 4 * (2 * len(counts)) ** 0.5
