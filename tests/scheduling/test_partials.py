"""Limits on partial prefills, and throttling: their exact grants."""

import pytest
from support.simulation import Simulation, simulate

from samebits.config import EngineConfig

BUDGET = {"max_num_batched_tokens": 100}  # by default, a prompt of over 81 tokens is long


def limited(most=None, long=None, **options):
    return BUDGET | {"max_num_partial_prefills": most, "max_long_partial_prefills": long} | options


def test_unset_the_first_prompt_takes_the_budget():
    assert simulate([250, 250, 30], **BUDGET).steps(3) == "100/0/0 100/0/0 50/50/0"


def test_so_many_prompts_share_the_budget_and_no_more():
    sim = simulate([150] * 3, **limited(2))
    assert sim.steps(5) == "50/50/0 50/50/0 50/50/0 1/1/98 1/1/52"


def test_a_threshold_alone_would_leave_more_part_way():
    options = {"long_prefill_token_threshold": 20}
    assert simulate([50] * 4, **BUDGET, **options).step() == "20/20/20/20"
    assert simulate([50] * 4, **limited(2, **options)).steps(3) == "20/20/0/0 20/20/0/0 10/10/20/20"


def test_prompts_that_fit_whole_are_not_partial():
    assert simulate([30] * 5, **limited(1)).steps(2) == "30/30/30/10/0 1/1/1/20/30"


@pytest.mark.parametrize("most", [2, None])
def test_a_short_prompt_overtakes_a_long_one_that_waits(most):
    sim = simulate([250, 250, 30], **limited(most, 1))
    assert sim.steps(4) == "70/0/30 99/0/1 81/18/1 1/98/1"


def test_it_overtakes_any_number_of_them():
    sim = simulate([250] * 200 + [30], **limited(2, 1))
    assert sim.step() == "70/" + "0/" * 199 + "30"


def test_the_threshold_says_what_is_long():
    sim = simulate([60, 60, 40], **limited(3, 1, long_prefill_token_threshold=40))
    assert sim.steps(2) == "40/0/40 20/40/1"


def test_a_prompt_that_is_mostly_cached_is_short():
    sim = Simulation(**limited(2, 1, enable_prefix_caching=True))
    sim.add(200, max_tokens=1, shared=200), sim.steps(2)
    sim.add(300), sim.add(300), sim.add(212, shared=200)
    assert sim.step() == "0/80/0/20"


def test_no_long_prompt_starves_behind_a_stream_of_short_ones():
    sim = Simulation(**limited(2, 1))
    longs, ended = [sim.add(200, max_tokens=1) for _ in range(3)], []
    for step in range(20):
        sim.add(70, max_tokens=1), sim.add(70, max_tokens=1), sim.step()
        assert sum(0 < seq.computed < 200 for seq in longs) <= 1
        assert len(sim.scheduler.running) <= 2
        ended += [step] * (sum(seq.finished for seq in longs) - len(ended))
    assert len(ended) == 3 and ended[-1] <= 3 * 200 / 50


def test_no_share_is_kept_for_a_prompt_that_has_no_blocks():
    sim = simulate([250], **limited(2, num_blocks=20))
    sim.step(), sim.add(250)
    assert sim.step() == "100/0"


def test_an_urgent_prompt_takes_the_place_of_a_less_urgent_one():
    sim = Simulation(**limited(1, scheduling_policy="priority", long_prefill_token_threshold=40))
    sim.add(200, priority=5), sim.step()
    sim.add(100, priority=0)
    assert sim.steps(3) == "0/40 0/40 40/20"


def test_long_prompts_are_a_part_of_all():
    with pytest.raises(ValueError, match=r"max_long_partial_prefills \(3\) exceeds"):
        EngineConfig(**limited(2, 3))


def test_throttled_prompts_advance_every_third_step_while_another_decodes():
    sim = simulate([10], **BUDGET, prefill_schedule_interval=3)
    sim.step(), sim.add(150)
    assert sim.steps(7) == "1/0 1/0 1/99 1/0 1/0 1/51 1/1"


def test_throttling_lapses_while_nothing_decodes():
    assert simulate([250], **BUDGET, prefill_schedule_interval=3).steps(3) == "100 100 50"


def test_throttling_lapses_while_prompts_are_left_waiting():
    sim = simulate([10, 200, 200], **BUDGET, prefill_schedule_interval=4)
    assert sim.steps(6) == "10/90/0 1/99/0 1/11/88 1/1/0 1/1/98 1/1/0"
