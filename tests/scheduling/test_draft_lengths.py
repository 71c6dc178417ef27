"""Adaptive draft lengths, against a machine whose step costs are given."""

from array import array

from samebits.scheduling.costs import RelativeCosts, StepCosts
from samebits.scheduling.draft_lengths import DraftLengths, Offer
from samebits.scheduling.sequence import Sequence


def machine(draft_cost=0.0, adaptive=True, backlog=0, experts=()):
    """Reading the weights takes as long as the arithmetic of five rows."""
    costs = StepCosts(RelativeCosts(0, 0, experts=experts))
    for _ in range(3):
        costs.record(500, 500, 10.0, prefilled=True)
    lengths = DraftLengths(
        8, adaptive, lambda _, most: Offer(most, backlog=backlog, cost=draft_cost), costs
    )
    costs.record(1, 1, 0.1, prefilled=False)
    return lengths


def streams(count):
    return [
        Sequence(request_id=str(i), tokens=array("i", [1]), depths=array("i", [1]), max_len=1000)
        for i in range(count)
    ]


def decode(lengths, seq, steps, right):
    counts = []
    for _ in range(steps):
        counts.append(count := lengths.choose([seq], False).get(seq, 0))
        if count:
            lengths.record_acceptance(seq, count, count * right)
    return counts


def test_length_follows_acceptance_down_to_zero_and_back():
    lengths, [seq] = machine(draft_cost=0.1), streams(1)
    assert decode(lengths, seq, 10, right=True)[-1] >= 6
    decode(lengths, seq, 40, right=False)
    assert 0 < sum(decode(lengths, seq, 100, right=False)) < 20
    assert decode(lengths, seq, 50, right=True)[-1] >= 6


def test_each_request_has_its_own_length():
    lengths, (good, bad) = machine(), streams(2)
    decode(lengths, good, 10, right=True)
    decode(lengths, bad, 10, right=False)
    chosen = lengths.choose([good, bad], False)
    assert chosen[good] >= 4 and bad not in chosen


def test_a_compute_bound_batch_drafts_nothing_unless_told_to():
    batch = streams(16)
    assert machine().choose(batch[:1], False) and not machine().choose(batch, False)
    assert machine(adaptive=False).choose(batch, False) == dict.fromkeys(batch, 8)


def test_a_draft_that_brings_its_own_experts_must_be_likelier():
    sparse, [seq] = machine(experts=((0.9, 1 / 16),)), streams(1)
    assert machine().choose([seq], False) and not sparse.choose([seq], False)


def test_a_long_catch_up_is_made_only_for_a_long_output():
    [seq], lengths = streams(1), machine(draft_cost=0.1, backlog=4000)
    assert not lengths.choose([seq], False)
    seq.tokens.extend([1] * 500)
    assert lengths.choose([seq], False)


def test_drafts_cost_more_beside_a_prefill():
    [seq] = batch = streams(1)
    assert machine().choose(batch, True)[seq] < machine().choose(batch, False)[seq]
