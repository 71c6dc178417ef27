"""The int8 cache: its size, its error, and its bits through every tier."""

from dataclasses import replace

import numpy as np
import pytest
from support.driving import answer, chosen_logprobs, drain, greedy, ids, random_tokens, run
from support.marks import full_except

from samebits import LLM

PROMPTS = [random_tokens(70 + seed, seed) for seed in range(3)]
PARAMS = greedy(12, prompt_logprobs=0)


def load(model, **options):
    return LLM(model, kv_cache_dtype="int8", **options)


def test_it_is_smaller_and_nearly_as_exact(folders):
    engines = [LLM(folders["llama"], kv_cache_dtype=kind) for kind in ("int8", "auto")]
    found, exact = (
        np.array(chosen_logprobs(run(x, PROMPTS[0], PARAMS).prompt_logprobs, PROMPTS[0]))
        for x in engines
    )
    assert 0 < abs(found - exact).max() < 0.05 * exact.std()
    [small], [usual] = (x.engine.parts.executor.runner.caches.kv.values() for x in engines)
    dim = usual.spec.head_dim
    assert small.read([0]).nbytes * 2 * dim == usual.read([0]).nbytes * (dim + 4)
    assert small.read([0]).nbytes == small.spec.block_bytes
    assert engines[0].fingerprint != engines[1].fingerprint


@pytest.mark.parametrize(
    "family", full_except(["llama", "ouro", "gemma4", "qwen3_5"], "llama", "ouro")
)
def test_chunks_swaps_and_the_disk_tier_keep_its_bits(family, folders, tmp_path):
    params = replace(PARAMS, exit_threshold=0.5) if family == "ouro" else PARAMS
    alone = load(folders[family], enable_prefix_caching=False, enable_chunked_prefill=False)
    expected = [answer(run(alone, prompt, params)) for prompt in PROMPTS]
    tight = {"block_size": 4, "kv_cache_dir": str(tmp_path), "max_num_batched_tokens": 23}
    tight |= {"scheduling_policy": "priority", "max_num_seqs": 1, "preemption_mode": "swap"}
    with load(folders[family], **tight) as llm:
        for number, prompt in enumerate(PROMPTS):
            llm.engine.add_request(str(number), ids(prompt), params, priority=-number)
            for _ in range(5):
                llm.engine.step()
        assert llm.engine.parts.offload.snapshots.bytes
        outputs, _ = drain(llm.engine)
    assert [answer(outputs[str(number)]) for number in range(3)] == expected
    with load(folders[family], **tight) as restarted:
        output = run(restarted, PROMPTS[0], params)
    assert output.num_cached_tokens >= 60 and answer(output) == expected[0]
    with LLM(folders[family], **tight) as wider:
        assert run(wider, PROMPTS[0], params).num_cached_tokens == 0


@pytest.mark.parametrize(
    "given", [{"calculate_kv_scales": True}, {"kv_cache_dtype_skip_layers": ["0"]}]
)
def test_options_that_would_change_its_scales_are_refused(given, tiny):
    with pytest.raises(ValueError, match="cannot go with an int8 cache"):
        load(tiny, **given)
    assert LLM(tiny, **given).fingerprint == LLM(tiny).fingerprint


def test_a_gpu_is_refused_by_name(tiny):
    with pytest.raises(ValueError, match='kv_cache_dtype="int8" is implemented only on a CPU'):
        load(tiny, device="cuda")
