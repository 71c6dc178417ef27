"""Which replica a prompt goes to."""

import contextlib
import itertools
from collections import Counter

import pytest
from support.driving import greedy, ids, run

from samebits import LLM, SamplingParams
from samebits.cluster.placement import Placement
from samebits.intake.checked import CheckedRequest

REPLICAS, NAMES = list("abcd"), map(str, itertools.count())


def checked(tokens, salt=None):
    return CheckedRequest(
        tokens=tokens, params=SamplingParams(), rules=None, seed=0, noise_key=0, cache_salt=salt
    )


def hold(stack, placement, tokens, replicas=REPLICAS, salt=None):
    job, request = next(NAMES), checked(tokens, salt)
    stack.enter_context(placement.holding(job, request))
    return placement.rank(job, replicas)[0]


def send(placement, *arguments, **options):
    with contextlib.ExitStack() as stack:
        return hold(stack, placement, *arguments, **options)


def test_the_longest_prefix_wins():
    placement = Placement(2, 100)
    seen = {"a": [1, 2, 3, 4], "b": [1, 2, 5, 6], "c": [1, 2, 5, 6, 7, 8], "d": [9, 9, 5, 6]}
    for name, tokens in seen.items():
        with placement.holding("job", checked(tokens)):
            placement.place("job", name)
    assert send(placement, [1, 2, 3, 4, 0]) == "a"
    assert send(placement, [1, 2, 5, 6, 7, 8, 0]) == "c"
    assert send(placement, [9, 9, 0, 0]) == "d"


@pytest.mark.parametrize("count", [2, 8, 50, 400])
def test_one_popular_prefix_cannot_swamp_a_replica(count):
    placement = Placement(2, 100)
    with contextlib.ExitStack() as stack:
        load = Counter(hold(stack, placement, [1, 2, 3]) for _ in range(count))
    least, most = min(load[name] for name in REPLICAS), max(load.values())
    assert most >= 2 and most - least <= max(2, least // 4)


@pytest.mark.parametrize("forgotten", ["never", "salt", "evicted", "replaced"])
def test_a_prefix_that_cannot_be_hit_does_not_attract(forgotten):
    placement = Placement(2, 3)
    with contextlib.ExitStack() as stack:
        hold(stack, placement, [1, 2, 3, 4], ["a"])  # it stays, so load alone would choose b
        if forgotten == "evicted":
            send(placement, [7] * 6, ["a"])
        if forgotten == "replaced":
            send(placement, [0], ["b"])
        chosen = send(placement, [1, 2, 3, 4], ["a", "b"], "x" if forgotten == "salt" else None)
    assert chosen == ("a" if forgotten == "never" else "b")


def test_it_remembers_the_keys_that_an_engine_caches(folders):
    with LLM(folders["ouro"], block_size=4) as llm:
        run(llm, ids(range(5, 18)) | {"cache_salt": "x"}, greedy(1))
        placement = Placement(4, 100, llm.engine.info.num_loops)
        send(placement, list(range(5, 18)), ["a"], "x")
        assert (
            placement._seen["a"].keys()
            == llm.engine.parts.scheduler.tables.groups[0].pool._index.keys()
            != set()
        )
