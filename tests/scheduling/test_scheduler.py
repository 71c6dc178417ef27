import json

import pytest
from support.checkpoints import DATA
from support.simulation import Simulation, simulate

from samebits.scheduling.plan import Limits

TRACES = [json.loads(line) for line in (DATA / "scheduler-traces.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["name"])
def test_every_grant_is_vllms(trace, policy):
    sim = Simulation(**trace["config"], scheduling_policy=policy)
    for step, expected in enumerate(trace["grants"]):
        for i, x in enumerate(trace["requests"]):
            if x["arrives"] == step:
                sim.add(x["prompt"], x["max_tokens"], 0, x["shared"], x["prefix"], name=i)
        spans = sim.plan().spans
        grants = {int(span.seq.request_id): span.stop - span.start for span in spans}
        assert [grants.get(i, 0) for i in range(len(expected))] == expected, f"step {step}"
        for span in spans:
            sim.land(span)
    assert sim.preemptions == trace["preemptions"]
    assert not sim.scheduler.has_work() and sim.pool.free == sim.pool.size


def test_prompts_share_one_budget():
    assert (
        simulate([800] * 3, max_num_batched_tokens=1024).steps(3) == "800/224/0 1/576/447 1/1/353"
    )


@pytest.mark.parametrize(
    ("chunking", "expected"), [(False, "800/0/0/0 1/800/10/0"), (True, "800/224/0/0 1/576/10/0")]
)
def test_nobody_overtakes_a_head_that_is_over_budget(chunking, expected):
    options = {"max_num_batched_tokens": 1024, "max_model_len": 1024, "max_num_seqs": 3}
    assert (
        simulate([800, 800, 10, 10], **options, enable_chunked_prefill=chunking).steps(2)
        == expected
    )


@pytest.mark.parametrize("caching", [False, True])
def test_concurrent_partial_prefills_get_400_400_224(caching):
    options = {"max_num_batched_tokens": 1024, "long_prefill_token_threshold": 400}
    sim = simulate([800] * 3, **options, enable_prefix_caching=caching)
    assert sim.steps(3) == "400/400/224 400/400/224 1/1/352"


def test_threshold_applies_to_a_lone_request():
    assert simulate([100], long_prefill_token_threshold=40).steps(4) == "40 40 20 1"


def test_blocks_are_shared_within_the_step_that_writes_them():
    sim = Simulation(
        max_num_batched_tokens=1024, long_prefill_token_threshold=400, enable_prefix_caching=True
    )
    seqs = [sim.add(800, shared=800) for _ in range(3)]
    assert sim.steps(2) == "400/400/16 400/1/1"
    assert [seq.cached for seq in seqs] == [0, 400, 784]


@pytest.mark.parametrize(("caching", "last"), [(False, "0/81"), (True, "0/17")])
def test_the_latest_admitted_is_preempted_and_recomputes_what_the_cache_lacks(caching, last):
    sim = Simulation(num_blocks=10, enable_prefix_caching=caching)
    sim.add(80, max_tokens=3), sim.add(80)
    assert sim.steps(4) == f"80/80 1/P 1/0 {last}"


def test_admission_needs_blocks_for_the_whole_prompt_but_reserves_none():
    assert simulate([64, 100], num_blocks=10, max_num_batched_tokens=64).steps(2) == "64/0 1/0"
    sim = simulate([128, 128], num_blocks=10, long_prefill_token_threshold=32)
    assert sim.steps(3) == "32/32 32/32 32/P"


def test_watermark_holds_back_admission_unless_nothing_runs():
    assert simulate([80, 64], num_blocks=10, watermark=0.2).step() == "80/0"
    assert simulate([80, 64], num_blocks=10).step() == "80/64"
    assert simulate([150], num_blocks=10, watermark=0.2).step() == "150"


@pytest.mark.parametrize(
    ("length", "hit", "grant"), [(8, 0, 8), (16, 0, 16), (32, 16, 16), (33, 32, 1)]
)
def test_the_last_token_of_a_repeated_prompt_is_recomputed(length, hit, grant):
    sim = Simulation(enable_prefix_caching=True)
    sim.add(length, max_tokens=1, shared=length), sim.step()
    again = sim.add(length, shared=length)
    assert (sim.step(), again.cached) == (f"0/{grant}", hit)


def test_eviction_takes_keyless_then_unused_then_least_recently_used_blocks():
    sim = Simulation(num_blocks=10, enable_prefix_caching=True)
    a, b = sim.add(55, shared=48), sim.add(53, shared=48)
    sim.step()
    assert (list(a.tables[None]), list(b.tables[None])) == ([0, 1, 2, 3], [0, 1, 2, 4])
    sim.scheduler.finish(a), sim.scheduler.finish(b)
    assert [sim.pool.allocate() + 1 for _ in range(10)] == [5, 4, 6, 7, 8, 9, 10, 3, 2, 1]
    assert sim.pool.lookup(a.key(0, 16)) is None


def test_a_waiting_prompts_start_follows_its_prefix_as_that_grows_and_is_evicted():
    sim = Simulation(num_blocks=10, enable_prefix_caching=True, max_num_batched_tokens=48)
    writer, waiting = sim.add(96, max_tokens=1, shared=96), sim.add(100, shared=96)

    def start():
        return dict(sim.scheduler.next_waiting(2))[waiting]

    starts = [start()]
    while not writer.finished:
        sim.step(), starts.append(start())
    for _ in range(7):  # four blocks were never used
        sim.pool.allocate()
    starts.append(start())
    sim.pool.forget_all()
    assert [*starts, start()] == [0, 48, 96, 48, 0]


def test_a_failed_step_takes_back_the_blocks_that_it_promised():
    sim = Simulation(enable_prefix_caching=True, long_prefill_token_threshold=32)
    writer = sim.add(100, shared=100)
    sim.step()
    reader = sim.add(100, shared=100)
    assert sim.describe(sim.plan()) == "32/32" and reader.computed == 64
    sim.scheduler.roll_back()
    assert (writer.computed, reader.computed) == (32, 0)
    assert [sim.pool.lookup(writer.key(i, 16)) is None for i in range(6)] == [False] * 2 + [
        True
    ] * 4


def test_drafts_share_what_is_left_of_the_budget():
    ngram = {"method": "ngram", "num_speculative_tokens": 4}
    sim = simulate([10] * 3, speculative_config=ngram)
    sim.step()
    plan = sim.scheduler.schedule(Limits(budget=9), drafts=dict.fromkeys(sim.seqs, 4))
    assert [span.rows for span in plan.spans] == [5, 3, 1]


def prioritised(**options):
    return Simulation(scheduling_policy="priority", **options)


def test_the_least_urgent_is_the_victim_and_that_step_admits_nobody():
    sim, seen = prioritised(num_blocks=8), []
    for prompt, priority in [(56, 5), (64, 0), (10, 1)]:
        sim.add(prompt, priority=priority)
        seen.append(sim.step())
    assert [*seen, sim.step()] == ["56", "1/64", "P/1/0", "0/1/10"]


@pytest.mark.parametrize(("priority", "expected"), [(0, "P/10"), (5, "1/0"), (9, "1/0")])
def test_only_a_strictly_more_urgent_arrival_takes_a_slot(priority, expected):
    sim = prioritised(max_num_seqs=1)
    sim.add(10, priority=5), sim.step()
    sim.add(10, priority=priority)
    assert sim.step() == expected


def test_displacement_takes_the_fewest_least_urgent_and_admits_nobody_after():
    sim = prioritised(num_blocks=9)
    for priority in (7, 5, 6):
        sim.add(40, priority=priority)
    sim.step()
    sim.add(60, priority=0), sim.add(5, priority=1)
    assert sim.step() == "P/1/P/60/0"


def test_nobody_is_displaced_in_vain():
    sim = prioritised(num_blocks=9)
    sim.add(90, priority=0), sim.add(20, priority=9), sim.step()
    sim.add(70, priority=1), sim.add(5, priority=2)
    assert sim.step() == "1/1/0/0"


def test_shared_blocks_do_not_count_as_freed_by_a_victim():
    sim = prioritised(num_blocks=6, enable_prefix_caching=True)
    sim.add(70, priority=0, shared=64), sim.add(70, priority=9, shared=64), sim.step()
    sim.add(30, priority=1)
    assert sim.step() == "1/1/0"


def test_admission_leaves_room_for_more_urgent_prompts_to_finish():
    sim = prioritised(num_blocks=10, long_prefill_token_threshold=32)
    sim.add(128, priority=0), sim.add(128, priority=1)
    assert sim.steps(3) == "32/0 32/0 32/0"


def test_a_victim_in_flight_is_waited_for_and_gets_no_second_grant():
    sim = prioritised(max_num_seqs=1)
    sim.add(10, priority=5)
    [span] = sim.plan().spans
    sim.add(10, priority=0)
    assert sim.describe(sim.plan()) == "0/0"
    sim.land(span)
    assert sim.step() == "P/10"


def test_a_sequence_aborted_in_flight_keeps_its_blocks_until_it_lands():
    sim = simulate([40], num_blocks=10)
    [span] = sim.plan().spans
    sim.scheduler.finish(span.seq)
    assert sim.pool.free == 7
    sim.scheduler.commit(span)
    assert sim.pool.free == 10 and not sim.scheduler.has_work()
