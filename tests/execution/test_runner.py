"""Loop-level batching."""

from array import array

import pytest
from support.checkpoints import TINY
from support.driving import (
    answer,
    assert_nothing_leaked,
    drain,
    greedy,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)

from samebits import LLM
from samebits.execution.flight import Flight

PROMPT = random_tokens(21)


def kv_layers(batch):
    return next(x.tolist() for column, x in batch.columns.items() if column.name == "kv_layers")


def test_the_shared_layout_warns_and_needs_one_set_of_kv_layers(caplog):
    def blocks(layout):
        return LLM(
            TINY / "ouro", kv_layout=layout, kv_cache_memory_bytes=2**22
        ).engine.last_step.free_blocks

    assert blocks("shared") == 4 * blocks("last_exited") and "quality can collapse" in caplog.text


def test_depths_share_passes_and_exited_rows_are_replaced_at_once():
    llm = LLM(TINY / "ouro", max_num_batched_tokens=256)
    engine, runner, passes = llm.engine, llm.engine.parts.executor.runner, []
    for depth in (1, 2, 3, 4):
        engine.add_request(str(depth), ids(PROMPT), greedy(100, max_loops=depth))
    engine.step()
    core = runner._core
    runner._core = lambda batch, *x, **y: passes.append(kv_layers(batch)) or core(batch, *x, **y)
    lengths = {x.request_id: len(x.outputs[0].token_ids) for _ in range(12) for x in engine.step()}
    assert lengths == {"1": 13, "2": 7, "3": 5, "4": 4}
    assert [len(rows) for rows in passes] == [4] * 12 and len(set(passes[3])) == 3
    for depth, output in drain(engine)[0].items():
        assert answer(output) == answer(
            run(LLM(TINY / "ouro"), PROMPT, greedy(100, max_loops=int(depth)))
        )


def test_rows_in_flight_count_against_the_budget_and_outlive_an_abort():
    llm = LLM(TINY / "huginn", max_num_batched_tokens=24, block_size=4)
    engine = llm.engine
    poison_new_blocks(llm)
    engine.add_request("quick", ids([9]), greedy(40, max_loops=1)), engine.step()
    engine.add_request("writer", ids(PROMPT), greedy()), engine.step()
    engine.add_request("reader", ids(PROMPT + PROMPT), greedy()), engine.step()
    assert engine.last_step.grants == {"quick": 1, "reader": 2}
    engine.abort_request("writer")
    reader = drain(engine)[0]["reader"]
    assert reader.num_cached_tokens == 20
    assert answer(reader) == answer(run(LLM(TINY / "huginn"), PROMPT + PROMPT, greedy()))
    assert_nothing_leaked(llm)


@pytest.mark.parametrize(("table", "first_to_land"), [([0, 1, 3], 2), ([4, 5, 3], 1)])
def test_a_shallow_span_lands_no_sooner_than_the_span_that_writes_its_prefix(table, first_to_land):
    runner = LLM(TINY / "huginn", block_size=4).engine.parts.executor.runner
    writer = Flight(
        tokens=PROMPT[:9],
        start=0,
        tables={None: array("i", [0, 1, 2])},
        depths=[6] * 9,
        first_wanted=8,
    )
    reader = Flight(
        tokens=PROMPT[8:9], start=8, tables={None: array("i", table)}, depths=[1], first_wanted=0
    )
    assert runner.run([writer, reader])[0] == [writer, reader][-first_to_land:]
