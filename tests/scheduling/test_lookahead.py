"""The cache slots and the budget that drafts take."""

import pytest
from support.checkpoints import write_model
from support.driving import (
    answer,
    drain,
    greedy,
    ids,
    random_tokens,
    run,
)
from support.speculation import drafting, speculate, twin

from samebits import LLM

PROMPT = random_tokens(40)


def test_lookahead_is_asked_for_at_admission_and_in_decode_only(tiny):
    llm = twin(tiny, max_num_batched_tokens=32, num_blocks=20)
    engine, tables, asked = llm.engine, llm.engine.parts.scheduler.tables, []
    grow = tables.grow
    tables.grow = lambda seq, positions: asked.append(positions) or grow(seq, positions)
    engine.add_request("r", ids(random_tokens(96)), greedy(50))
    seen = []
    for _ in range(4):
        engine.step()
        step = engine.last_step
        seen.append((max(asked), step.grants["r"], step.lookahead["r"], 20 - step.free_blocks))
    assert seen == [(36, 32, 4, 3), (64, 32, 0, 4), (96, 32, 0, 6), (101, 5, 4, 7)]


def test_a_second_request_fits_because_later_chunks_have_no_lookahead(tiny):
    options = {"long_prefill_token_threshold": 32, "max_num_batched_tokens": 128, "num_blocks": 6}
    engine = twin(tiny, **options).engine
    engine.add_request("long", ids(random_tokens(90)), greedy(1))
    engine.step()
    engine.add_request("short", ids(random_tokens(32, seed=1)), greedy(1))
    engine.step()  # 64 positions and 32 fill all six blocks; four more for either would not fit
    step = engine.last_step
    assert step.grants == {"long": 32, "short": 32} and step.lookahead == {"long": 0, "short": 0}
    assert not step.preempted


@pytest.mark.parametrize(
    ("length", "max_tokens", "options", "grants"),
    [
        (80, 50, {"max_num_batched_tokens": 50}, [50, 30, 4]),
        (97, 50, {"max_model_len": 100}, [97, 2]),
        (10, 3, {}, [10, 2]),
        (10, 50, {"max_num_batched_tokens": 3}, [3, 3, 3, 1, 3]),
        (4, 50, {"long_prefill_token_threshold": 2}, [2, 2, 2]),
    ],
)
def test_drafts_shrink_to_every_limit(tiny, length, max_tokens, options, grants):
    engine = twin(tiny, 3, **{"max_num_batched_tokens": 200} | options).engine
    engine.add_request("r", ids(random_tokens(length)), greedy(max_tokens))
    assert [step.grants["r"] for step in drain(engine)[1]][: len(grants)] == grants


def test_drafts_take_only_blocks_that_nobody_needs(tiny):
    engine = twin(tiny, block_size=4, num_blocks=5, max_num_batched_tokens=64).engine
    for seed, (name, length) in enumerate({"a": 6, "b": 8}.items()):
        engine.add_request(name, ids(random_tokens(length, seed)), greedy(9))
    engine.step()
    assert engine.last_step.lookahead == {"a": 4, "b": 0}
    engine.step()  # b needs the block that a held for lookahead
    assert engine.last_step.grants == {"a": 2, "b": 4} and not engine.last_step.preempted


def test_rejected_positions_never_reach_the_prefix_cache(tiny, tmp_path):
    other = drafting("draft_model", model=write_model(tmp_path, seed=1))
    llm = LLM(tiny, block_size=2, speculative_config=other)
    output, drafted, accepted = speculate(llm, PROMPT, greedy(12))
    assert accepted < drafted
    assert len(llm.engine.parts.scheduler.tables.groups[0].pool._keys) == (40 + 11) // 2
    turn = PROMPT + list(output.outputs[0].token_ids)
    again = run(llm, turn, greedy())
    assert again.num_cached_tokens == 50
    assert answer(again) == answer(run(LLM(tiny), turn, greedy()))
