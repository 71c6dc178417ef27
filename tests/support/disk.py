"""Runs an engine with a disk tier, and compares it with an engine that has no cache."""

from samebits import LLM

from .driving import (
    answer,
    assert_nothing_leaked,
    greedy,
    poison_new_blocks,
    random_tokens,
    run,
)
from .schedules.driver import lone_engine

PROMPT, PARAMS = random_tokens(70), greedy(20)


def cached(model, folder, prompt=PROMPT, params=PARAMS, lora=None, answering=None, **schedule):
    """The tokens that a new engine finds. `answering` has the options that change answers."""
    options = {"block_size": 4} | (answering or {}) | schedule
    with LLM(model, kv_cache_dir=folder, **options) as llm:
        poison_new_blocks(llm)
        output = run(llm, prompt, params, lora_request=lora)
        assert llm.engine.stats().disk_hits >= output.num_cached_tokens
        assert_nothing_leaked(llm)
    lone = lone_engine(model, **answering or {})
    assert answer(output) == answer(run(lone, prompt, params, lora_request=lora))
    return output.num_cached_tokens


def entries(folder):
    return sorted(path for path in folder.glob("*/*") if len(path.name) == 64)
