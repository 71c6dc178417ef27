"""Pacing against a simulated clock, whose costs the pacer is not told."""

import random
from unittest import mock

import pytest
from support.simulation import Simulation

from samebits.scheduling.costs import RelativeCosts, StepCosts
from samebits.scheduling.pacing import Pacer


class Paced(Simulation):
    def __init__(self, floor=0.01, row=0.002, experts=(), **options):
        unset = {"max_num_batched_tokens": None, "max_model_len": 16384, "num_blocks": 4000}
        super().__init__(**unset | options)
        self.floor, self.row, self.experts = floor, row, experts
        self.costs = StepCosts(RelativeCosts(attention=1 / 2500, head=0.25, experts=experts))
        self.random = random.Random(0)
        self.pacer = Pacer(self.scheduler, self.costs)
        self.add(64, max_tokens=8)
        self.until_first_token(self.seqs[0])

    def tick(self):
        plan = self.plan(self.pacer.limits({}))
        positions = [i for span in plan.spans for i in range(span.start, span.stop)]
        seconds = self.floor + self.row * sum(1 + i / 2000 for i in positions)
        for share, chosen in self.experts:  # each row really draws its experts
            picks = {x for _ in positions for x in self.random.sample(range(64), int(64 * chosen))}
            seconds += self.floor * share * (len(picks) / (64 * chosen) - 1)
        prefilled = not all(span.seq.decoding for span in plan.spans)
        self.costs.record(
            sum(map(self.costs.work_of, plan.spans)), len(positions), seconds, prefilled
        )
        for span in plan.spans:
            self.land(span)
        return seconds, {span.seq: span.stop - span.start for span in plan.spans}

    def until_first_token(self, seq):
        steps = []
        while not seq.decoding:
            steps.append(self.tick())
        return steps

    def streams(self, count):
        added = [self.add(20, max_tokens=10_000) for _ in range(count)]
        for _ in range(20):
            self.tick()
        return added


@pytest.mark.parametrize(
    ("options", "target"),
    [({}, 0.1), ({"target_step_ms": 40}, 0.04), ({"floor": 0.15, "row": 0.02}, 3 * 0.21)],
)
def test_streams_keep_their_pace_through_a_long_prompt(options, target):
    paced = Paced(**options)
    streams, long = paced.streams(3), paced.add(4000)
    steps = paced.until_first_token(long)
    assert all(grants[x] == 1 for _, grants in steps for x in streams)
    seconds = sorted(seconds for seconds, _ in steps)
    assert 0.75 * target < seconds[len(steps) // 2] and seconds[-1] < 1.4 * target
    assert steps[-2][1][long] < 0.7 * steps[3][1][long]  # later positions cost more


def test_steps_last_half_a_second_when_nothing_decodes():
    paced = Paced()
    while paced.scheduler.has_work():
        paced.tick()
    steps = paced.until_first_token(paced.add(6000))
    assert all(0.4 < seconds < 0.6 for seconds, _ in steps[2:-1])


def test_the_experts_that_a_chunk_brings_count_against_the_target():
    paced = Paced(floor=0.05, row=0.004, experts=((0.8, 1 / 16),), target_step_ms=400)
    paced.streams(1)
    steps = paced.until_first_token(paced.add(500))
    seconds = sorted(seconds for seconds, _ in steps)
    assert seconds[len(steps) // 2] > 0.3 and seconds[-1] < 0.5


@pytest.mark.parametrize(
    ("model", "most"),
    [
        ({"floor": 0.4, "row": 0.04}, 1.2),
        ({"floor": 0.1, "row": 0.004, "experts": ((0.8, 1 / 16),)}, 2),
    ],
    ids=["dense", "experts"],
)
def test_a_lone_prompts_chunks_repay_reading_the_weights(model, most):
    paced = Paced(**model)
    while paced.scheduler.has_work():
        paced.tick()
    steps = paced.until_first_token(paced.add(2000))
    arithmetic = sum(paced.row * (1 + position / 2000) for position in range(2000))
    assert sum(seconds for seconds, _ in steps) < most * arithmetic


def test_a_windowed_layers_work_stops_growing():
    costs = RelativeCosts(attention=0, head=0, windows=((100, 0.01),))
    assert costs.work(10, 4) < costs.work(100, 4) == costs.work(1000, 4)


def test_a_short_prompt_shares_the_budget_with_a_long_one():
    paced = Paced()
    paced.streams(3)
    long = paced.add(4000)
    paced.tick()
    [(_, grants)] = paced.until_first_token(paced.add(10))
    assert grants[long] > 10


def test_a_long_prompt_advances_under_a_flood_and_an_impossible_target():
    paced = Paced(target_step_ms=1)
    paced.streams(3)
    long = paced.add(100)
    while not long.decoding:
        paced.add(3, max_tokens=2)
        assert paced.tick()[1][long] >= 1


def test_a_users_threshold_is_an_upper_bound():
    paced = Paced(long_prefill_token_threshold=7)
    long = paced.add(700)
    assert max(grants[long] for _, grants in paced.until_first_token(long)) == 7


def test_a_step_does_not_walk_the_prefix_of_every_waiting_prompt():
    blocks = 1000
    options = {"max_model_len": 20_000, "num_blocks": blocks + 100, "max_num_seqs": 128}
    paced = Paced(enable_prefix_caching=True, **options)
    stream = paced.add(16 * blocks + 1, shared=16 * blocks)
    paced.until_first_token(stream)
    waiting = [paced.add(16 * (blocks + 200), shared=16 * blocks) for _ in range(64)]
    paced.tick()
    with mock.patch.object(paced.pool, "lookup", wraps=paced.pool.lookup) as lookup:
        assert paced.tick()[1] == {stream: 1}
    assert lookup.call_count < blocks + 3 * len(waiting)  # only the first in line is walked
    assert paced.scheduler.next_waiting(64) == [(seq, 16 * blocks) for seq in waiting]
