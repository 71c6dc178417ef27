"""Where recurrent states are saved, and which are evicted, with no model. Blocks hold 16 tokens."""

from array import array

import pytest
from support.simulation import Simulation

from samebits.scheduling.cache.states import StateGroup


def hybrid(slots=64, **options):
    return Simulation(slots=slots, enable_prefix_caching=True, **options)


def finish(simulation):
    while simulation.scheduler.has_work():
        simulation.step()
    assert not simulation.scheduler.tables.usage


def saved(simulation, seq):
    blocks = range(len(seq.tokens) // 16)
    return [
        16 * i + 16 for i in blocks if simulation.states.pool.lookup(seq.key(i, 16)) is not None
    ]


@pytest.mark.parametrize("budget", [16, 23, 200, 1000])
@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        (45, 1, [32]),
        (45, 63, [32, 96]),
        (50, 51, [32, 48, 80, 96]),  # each ends just past a boundary, which a template may rewrite
        (48, 11, [32, 48]),
        (590, 220, [256, 512, 576, 768, 800]),
    ],
)
def test_saved_states_are_the_same_for_any_chunks(budget, prompt, output, expected):
    simulation = hybrid(max_num_batched_tokens=budget)
    seq = simulation.add(prompt, output)
    finish(simulation)
    assert saved(simulation, seq) == expected
    assert simulation.states.pool.saved == len(expected)


@pytest.mark.parametrize(("tokens", "interval"), [(7, 256), (1650, 1792), (50_000, 4096)])
def test_larger_states_are_saved_more_sparsely(tokens, interval):
    assert StateGroup(4, 16, tokens).interval == interval


def test_the_request_that_parts_from_an_earlier_one_saves_the_state_for_the_third():
    simulation = hybrid()
    for _ in range(4):
        simulation.add(150, 1, shared=70)
        finish(simulation)
    assert [seq.cached for seq in simulation.seqs] == [0, 0, 64, 64]


def test_requests_that_arrive_together_wait_one_step_for_their_shared_state():
    simulation = hybrid(max_num_batched_tokens=1000)
    for _ in range(3):
        simulation.add(150, 9, shared=70)
    assert simulation.steps(2) == "150/0/0 1/86/86"


def test_they_wait_through_a_chunked_prefix_and_leave_no_state_on_the_way():
    simulation = hybrid(long_prefill_token_threshold=32)
    first, _ = (simulation.add(140, 1, shared=100) for _ in range(2))
    assert simulation.steps(5) == "32/0 32/0 32/0 32/32 12/12"
    assert saved(simulation, first) == [96, 128]


def test_nobody_waits_for_less_urgent_work():
    simulation = hybrid(long_prefill_token_threshold=32)
    simulation.add(140, shared=100, priority=1)
    simulation.step()
    simulation.add(140, shared=100)
    assert simulation.step() == "32/32"


def test_a_prefill_that_was_preempted_resumes_from_its_last_boundary():
    simulation = hybrid(max_num_seqs=1, max_num_batched_tokens=50)
    simulation.add(140, priority=1)
    simulation.steps(2)
    simulation.add(9, 1)
    assert simulation.steps(2) == "P/9 44/0"


def test_four_slots_let_one_sequence_run():
    simulation = hybrid(slots=11)
    for _ in range(3):
        simulation.add(40, 2)
    assert simulation.steps(3) == "40/40/0 1/1/0 0/0/40"


@pytest.mark.parametrize(("state_tokens", "survivor"), [(1, "short"), (200, "long")])
def test_eviction_weighs_a_states_size(state_tokens, survivor):
    """Small states go in order of use. Of large ones, those that spare little go first."""
    simulation = hybrid(slots=4, state_tokens=state_tokens)
    seqs = {}
    for name, length in {"long": 205, "short": 29, "third": 30, "last": 31}.items():
        seqs[name] = simulation.add(length, 1)
        finish(simulation)
    assert [name for name in ("long", "short") if saved(simulation, seqs[name])] == [survivor]


def test_a_state_that_was_hit_stays_when_its_own_sequence_passes_on():
    simulation = hybrid()
    first = simulation.add(13, 80)
    simulation.steps(22)
    second = simulation.add(33, 1)
    second.tokens = first.tokens[:32] + array("i", [7])
    finish(simulation)
    assert second.cached == 32 and saved(simulation, first) == [32, 80]


def test_a_failed_step_saves_nothing_and_keeps_the_state_that_it_started_from():
    simulation = hybrid(max_num_batched_tokens=20)
    seq = simulation.add(45)
    simulation.step()
    before = seq.slots.current
    simulation.plan()
    assert sorted(seq.slots.fresh) == [32, 40]
    simulation.scheduler.roll_back()
    assert list(simulation.states.pool.holders) == [before] and saved(simulation, seq) == [16]
