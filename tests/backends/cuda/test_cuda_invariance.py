"""The property test: in bfloat16 on a GPU, and cut down to a sample in the interpreter."""

import functools
from collections import Counter
from dataclasses import replace

from devices import NATIVE
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.driving import answer, assert_nothing_leaked, poison_new_blocks, run
from test_invariance import LONGEST, LOOPS, METHODS, requests, schedules, serve, some, speculations

from samebits import LLM


def shortened(request):
    tokens = request["prompt"]["prompt_token_ids"][-3:]
    return request | {
        "prompt": {"prompt_token_ids": tokens},
        "params": replace(request["params"], max_tokens=2, n=1),
    }


def test_no_schedule_changes_an_answer(folders):
    seen = Counter()
    cuda = functools.partial(LLM, device="cuda", max_model_len=LONGEST)

    @functools.cache
    def lone_engine(family):
        return cuda(folders[family], enable_chunked_prefill=False, enable_prefix_caching=False)

    @settings(
        max_examples=100 if NATIVE else 2,
        phases=[Phase.generate],  # shrinking would take longer than the whole check may
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    @given(some("ouro", *LOOPS) if NATIVE else some("qwen3"), schedules(), st.data())
    def check(family, schedule, data):
        workload = data.draw(st.lists(requests(family), min_size=2, max_size=6 if NATIVE else 2))
        workload = workload if NATIVE else list(map(shortened, workload))
        drafts = data.draw(speculations(data.draw(some(*METHODS)), family, folders))
        with cuda(folders[family], speculative_config=drafts, **schedule) as llm:
            poison_new_blocks(llm)
            outputs = serve(llm, workload, seen)
            assert_nothing_leaked(llm)
        lone = lone_engine(family)
        assert llm.fingerprint == lone.fingerprint
        for i, request in enumerate(workload):
            if i in outputs or request["aborts_after"] is None:
                assert answer(outputs[i]) == answer(run(lone, request["prompt"], request["params"]))
                seen["answers"] += 1

    check()
    features = ["chunks", "mixed batches", "preemptions", "swaps", "hits", "early exits"]
    features += ["draft_model accepted", "draft_model rejected"]
    assert all(seen[x] for x in (features if NATIVE else ["answers"])), seen
