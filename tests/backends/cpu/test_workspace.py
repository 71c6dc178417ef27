"""The memory that a step works in."""

import weakref
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import write_model
from support.driving import answer, greedy, ids, random_tokens, run
from support.ops import Span, attend, cpu_bench, normal

from samebits import LLM
from samebits.backends.cpu.runtime import workspace
from samebits.backends.cpu.runtime.program import Program
from samebits.backends.cpu.runtime.workspace import Buffer, Workspace, place_buffers


def test_a_buffers_place_is_reused_only_after_its_last_call():
    a, b, c, d = (Buffer(floats=10) for _ in range(4))
    offsets, size = place_buffers([[a], [a, b], [b, c, a], [c, d]])
    assert len({offsets[x] for x in (a, b, c)}) == 3 and offsets[d] != offsets[c] and size == 30


def test_a_place_serves_buffers_of_other_sizes():
    large, link, small, tiny = (Buffer(floats=n) for n in (100, 10, 60, 30))
    assert place_buffers([[large, link], [link, small, tiny]])[1] == 110


@given(st.lists(st.tuples(st.integers(1, 9), st.sets(st.integers(0, 7), min_size=1)), max_size=12))
def test_buffers_that_live_at_once_never_overlap(drawn):
    calls = {Buffer(floats): own for floats, own in drawn}
    offsets, size = place_buffers([[x for x in calls if call in calls[x]] for call in range(8)])
    places = {x: set(range(offsets[x], offsets[x] + x.floats)) for x in calls}
    assert all(max(place) < size for place in places.values())
    for a, b in combinations(calls, 2):
        if min(calls[a]) <= max(calls[b]) and min(calls[b]) <= max(calls[a]):
            assert not places[a] & places[b]


@pytest.fixture
def allocations(monkeypatch):
    """A weak reference to each workspace's memory. It dies with the last view of it."""
    made, allocate = [], workspace.allocate

    def watched(*arguments):
        memory = allocate(*arguments)
        made.append(weakref.ref(memory.base))
        return memory

    monkeypatch.setattr(workspace, "allocate", watched)
    return made


def test_a_large_step_takes_what_its_rows_need_and_gives_it_back(tmp_path, allocations):
    """The core and the coda each have a layer, whose widest tensor dwarfs all others."""

    def held():
        return sum(memory().nbytes for memory in allocations if memory() is not None)

    rows, inner = 2048, 8192
    widest, model = rows * inner * 4, write_model(tmp_path, intermediate_size=inner)
    with LLM(model, max_num_batched_tokens=rows, enable_prefix_caching=False) as llm:
        runner, peaks = llm.engine.parts.executor.runner, []
        logits = runner.logits
        runner.logits = lambda *given: (peaks.append(held()), logits(*given))[1]
        for count in (1, 2, 4, 8, 16, rows // 64):
            llm.generate([ids([5] * 64)] * count, greedy(1, prompt_logprobs=0), use_tqdm=False)
        assert widest < max(peaks) < 1.15 * widest
        run(llm, [5], greedy())
        assert held() < widest / 10


def test_decoding_allocates_nothing_after_its_first_steps(llm, allocations):
    run(llm, random_tokens(30), greedy(2))
    made = len(allocations)
    run(llm, random_tokens(30, seed=1), greedy(50))
    assert len(allocations) == made > 0


@pytest.mark.parametrize(
    ("family", "quantization"), [("qwen3", None), ("huginn", None), ("llama", "int4")]
)
def test_no_stage_reads_what_another_left(folders, monkeypatch, family, quantization):
    def compute():
        with LLM(folders[family], quantization=quantization) as llm:
            return answer(run(llm, random_tokens(37), greedy(prompt_logprobs=1)))

    def poisoned(self, floats):
        memory = take(self, floats)
        memory[:] = np.nan
        return memory

    clean, take = compute(), Workspace.take
    monkeypatch.setattr(Workspace, "take", poisoned)
    assert compute() == clean


@pytest.mark.full
@pytest.mark.parametrize("heads", [(64, 25), (25, 64)])
def test_attention_stays_within_the_scratch_memory_that_it_asks_for(monkeypatch, heads):
    """Scratch is rounded up to a power of two, so an overrun would seldom show in a result."""
    bench, asked = cpu_bench(threads=1), []
    layers = [bench.attention(count, 1, 8) for count in heads]
    stage = bench.stage(lambda ops, x: [attend(ops, x, layer) for layer in layers][-1], 66 * 8)
    team = bench.backend._threads
    Program(team).run(extra_scratch_bytes=1 << 20)
    team._scratch[:] = 0xAB
    replay = team.run
    monkeypatch.setattr(team, "run", lambda *given: (asked.append(given[1]), replay(*given)))
    stage(normal(512, 66 * 8), spans=[Span(range(512), range(128))])
    assert asked[0] / 2 < np.flatnonzero(team._scratch[0] != 0xAB).max() < asked[0]
