"""Free memory limits which requests are answered, and never what they are answered with."""

import numpy as np
import pytest
from support.checkpoints import write_model
from support.driving import answer, assert_nothing_leaked, greedy, random_tokens, run
from support.training import write_trained

from samebits import LLM, PoolingParams
from samebits.backends.cpu.backend import CpuBackend
from samebits.loading.cache_size import WORKING_MEMORY

FACTORS = {"short_factor": [1.0] * 12, "long_factor": [4.0] * 12}
LONGROPE = {"type": "longrope", "original_max_position_embeddings": 256, **FACTORS}
PROMPT = random_tokens(30)


def test_a_busy_machine_has_the_fingerprint_and_the_answers_of_an_idle_one(tmp_path, monkeypatch):
    idle = LLM(write_model(tmp_path, rope_scaling=LONGROPE))
    monkeypatch.setattr(CpuBackend, "free_memory", lambda _: WORKING_MEMORY + 40_000)
    busy = LLM(tmp_path)
    capacity = busy.engine.info.capacity
    assert 30 < capacity < 256 and busy.fingerprint == idle.fingerprint
    assert busy.llm_engine.model_config.max_model_len == 512
    fitting = greedy(capacity - 30)
    assert answer(run(busy, PROMPT, fitting)) == answer(run(idle, PROMPT, fitting))

    [outgrown] = run(busy, PROMPT, greedy(None)).outputs
    assert outgrown.finish_reason == "error" and "memory" in outgrown.stop_reason
    assert outgrown.token_ids == run(idle, PROMPT, fitting).outputs[0].token_ids
    for params in (greedy(), PoolingParams()):
        with pytest.raises(ValueError, match=f"maximum context length is {capacity} tokens with"):
            run(busy, random_tokens(capacity + 1), params)
    assert_nothing_leaked(busy)


def fail_the_third_write(monkeypatch):
    write_rows, calls = CpuBackend.write_rows, []

    def failing(self, *arguments):
        calls.append(None)
        if len(calls) == 3 + 4:  # past the first layer's norms
            raise MemoryError
        write_rows(self, *arguments)

    monkeypatch.setattr(CpuBackend, "write_rows", failing)


def test_an_update_that_runs_out_of_memory_leaves_the_old_answers(tiny, tmp_path, monkeypatch):
    trained, expected = write_trained(tmp_path / "trained", tiny), run(LLM(tiny), PROMPT, greedy())
    with LLM(tiny, kv_cache_dir=tmp_path / "kv") as llm:
        fail_the_third_write(monkeypatch)
        with pytest.raises(MemoryError):
            llm.update_weights(trained)
        found = run(llm, PROMPT, greedy())
    assert (answer(found), found.fingerprint) == (answer(expected), expected.fingerprint)
    from_disk = run(LLM(tiny, kv_cache_dir=tmp_path / "kv"), PROMPT, greedy())
    assert from_disk.num_cached_tokens and answer(from_disk) == answer(expected)


def test_without_the_old_values_nothing_is_answered_until_an_update_succeeds(
    llm, tiny, tmp_path, monkeypatch
):
    trained = write_trained(tmp_path / "trained", tiny)
    llm.update_weights(trained)
    fail_the_third_write(monkeypatch)
    with pytest.raises(MemoryError):
        llm.update_weights(tiny)
    llm.update_weights({"model.norm.weight": np.ones(100, np.float32)})  # it mends too little
    with pytest.raises(ValueError, match=r"a failed update discarded .* update the weights"):
        run(llm, PROMPT, greedy())
    llm.update_weights(trained)
    assert answer(run(llm, PROMPT, greedy())) == answer(run(LLM(trained), PROMPT, greedy()))
