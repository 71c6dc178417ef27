"""The swap store."""

import pytest
from support.checkpoints import TINY
from support.driving import (
    answer,
    drain,
    granted,
    greedy,
    ids,
    random_tokens,
    run,
)

from samebits import LLM

PROMPT = random_tokens(21)


def displaced(swap_space):
    options = {"scheduling_policy": "priority", "preemption_mode": "swap", "max_num_seqs": 1}
    llm = LLM(TINY / "ouro", swap_space=swap_space, enable_prefix_caching=False, **options)
    llm.engine.add_request("slow", ids(PROMPT), greedy(), priority=1), llm.engine.step()
    llm.engine.add_request("urgent", ids([9]), greedy()), llm.engine.step()
    assert llm.engine.last_step.preempted == ["slow"]
    return llm


@pytest.mark.parametrize(("spare", "recomputed"), [(0, 0), (-1, 21)])
def test_a_full_swap_store_falls_back_to_recompute(spare, recomputed):
    two_blocks = 2 * 16 * 4 * 2 * 2 * 4 * 32 * 2  # slots, loops, layers, K and V, heads, dim, bytes
    llm = displaced((two_blocks + spare) / 2**30)
    outputs, steps = drain(llm.engine)
    assert granted(steps, "slow") == 7 + recomputed
    assert answer(outputs["slow"]) == answer(run(LLM(TINY / "ouro"), PROMPT, greedy()))


def test_an_aborted_victim_frees_its_snapshot():
    llm = displaced(1)
    assert llm.engine.parts.scheduler.swap.bytes > 0
    llm.engine.abort_request("slow")
    assert llm.engine.parts.scheduler.swap.bytes == 0
