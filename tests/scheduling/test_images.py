"""The encoder's budget, and where a chunk may end. A + is a tile that is encoded in that step."""

from support.simulation import Simulation

from samebits.scheduling.costs import RelativeCosts, StepCosts
from samebits.scheduling.pacing import Pacer
from samebits.scheduling.plan import Limits


def limited_steps(sim, count, find_limits):
    seen = []
    for _ in range(count):
        plan = sim.plan(find_limits())
        for span in plan.spans:
            sim.land(span)
        seen.append(sim.describe(plan))
    return " ".join(seen)


def test_a_tile_is_encoded_once_in_the_first_step_that_reaches_it():
    sim = Simulation(max_num_batched_tokens=30)
    sim.add(100, images=[("a", 40, 25, 25)])
    assert sim.steps(4) == "30 30+ 30+ 10"


def test_a_grant_stops_before_a_tile_that_is_over_the_budget_but_each_step_takes_one():
    sim = Simulation()
    sim.add(100, images=[("a", 10, 25, 25, 25)]), sim.add(40, images=[("b", 5, 25)])
    limits = Limits(200, encoder_budget=1)
    assert limited_steps(sim, 4, lambda: limits) == "35/5+ 25/0+ 40/0+ 1/35+"


def test_the_same_tile_is_free_in_the_same_step_and_later():
    sim = Simulation()
    sim.add(70, images=[("a", 0, 25), ("a", 30, 25)]), sim.add(40, images=[("a", 5, 25)])
    assert limited_steps(sim, 1, lambda: Limits(200, encoder_budget=1)) == "70/40+"
    sim.add(30, images=[("a", 1, 25)])
    assert sim.step() == "1/1/30"


def test_tiles_inside_a_hit_are_not_encoded_and_other_pixels_do_not_hit():
    sim = Simulation(enable_prefix_caching=True)
    sim.add(70, 1, shared=70, images=[("a", 20, 20, 26)]), sim.step()
    sim.encoded.clear()
    same, other = (sim.add(70, 1, shared=70, images=[(x, 20, 20, 26)]) for x in "ab")
    assert sim.step() == "0/6/54+++"  # the hit ends within the second tile
    assert (same.cached, other.cached) == (64, 16)


def test_a_whole_image_waits_for_a_step_that_has_room():
    sim = Simulation(max_num_batched_tokens=60, disable_chunked_mm_input=True)
    sim.add(100, images=[("a", 40, 25, 25)])
    assert sim.steps(2) == "40+ 60+"


def test_the_tiles_of_a_whole_image_are_encoded_ahead():
    sim = Simulation(disable_chunked_mm_input=True)
    sim.add(80, images=[("a", 0, 25, 25, 25)])
    assert limited_steps(sim, 3, lambda: Limits(200, encoder_budget=1)) == "0+ 0+ 80+"


def paced(**options):
    """A step has time for 50 rows, and a tile takes as long as 250."""
    sim = Simulation(max_num_batched_tokens=None, target_step_ms=100, **options)
    costs = StepCosts(RelativeCosts(attention=0, head=0, tile_token=10))
    costs.work_within = lambda seconds, rows: 50
    sim.add(5), limited_steps(sim, 1, lambda: Limits(5))
    sim.add(100, images=[("a", 10, 25, 25, 25)])
    return limited_steps(sim, 8, lambda: Pacer(sim.scheduler, costs).limits({}))


def test_pacing_gives_a_step_one_tile_and_little_else():
    assert paced() == "1/10 1/1+ 1/24 1/1+ 1/24 1/1+ 1/39 1/1"


def test_pacing_lets_a_whole_image_through():
    assert paced(disable_chunked_mm_input=True) == "1/10 1/0+ 1/0+ 1/75+ 1/15 1/1 1/1 1/1"
