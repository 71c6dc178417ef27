"""What a snapshot puts back into the cache."""

import pytest
from support.driving import (
    answer,
    drain,
    granted,
    greedy,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)

from samebits import LLM


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("length", [3, 8, 10])
def test_every_block_is_restored_that_the_prefix_cache_does_not_give(llm, tiny, length, caching):
    """A victim often gets its old blocks again, which would hide one that is left out."""
    options = {"scheduling_policy": "priority", "preemption_mode": "swap", "max_num_seqs": 1}
    prompt = random_tokens(length)
    with LLM(tiny, block_size=4, enable_prefix_caching=caching, **options) as swapping:
        poison_new_blocks(swapping)
        engine = swapping.engine
        engine.add_request("victim", ids(prompt), greedy(8), priority=1), engine.step()
        engine.add_request("urgent", ids([9]), greedy(1))
        outputs, steps = drain(engine)
    assert steps[0].swapped_sequences == 1 and granted(steps, "victim") == 7
    assert answer(outputs["victim"]) == answer(run(llm, prompt, greedy(8)))
