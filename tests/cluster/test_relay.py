"""Faults that would take minutes to stage with real replicas, played by scripted ones."""

import asyncio

import pytest

from samebits import SamplingParams
from samebits.cluster.messages import Parcel, Update
from samebits.cluster.relay import NoReplica, Relay, ReplicaLost
from samebits.engine.intake import Order
from samebits.server.errors import ApiError
from samebits.worker.messages import Delta

PARCEL, LOST = Parcel("reference", 1), ReplicaLost("ActorDiedError")


def token(value, choice=0, ends=False, parcel=None):
    reason = "stop" if ends else None
    return Update([Delta("", 0, choice, [value], None, [2], reason, None, False, 0, None)], parcel)


class Scripted:
    role, up = "scripted", True

    def __init__(self, *legs):
        self._legs, self.jobs = list(legs), []

    async def run(self, job, patience):
        self.jobs.append(job)
        for event in self._legs.pop(0):
            if isinstance(event, Exception):
                raise event
            yield event


def relayed(decode, prefill=None, n=1):
    async def collect():
        order = Order(None, [5] * 8, SamplingParams(n=n), 0, frozenset())
        batches = await Relay(decode, prefill, 8).submit("job", [order], 0)
        return [delta.token_ids[0] async for batch in batches for delta in batch]

    return asyncio.run(collect())


def test_three_failovers_are_survived_and_a_fourth_is_an_error():
    deaths = [[token(value), LOST] for value in (1, 2, 3)]
    decode = Scripted(*deaths, [token(4, ends=True), LOST])
    assert relayed(decode) == [1, 2, 3, 4]
    assert decode.jobs[-1].leg.history == ([(1, 2), (2, 2), (3, 2)],)
    with pytest.raises(ApiError, match=r"4 replicas in turn failed .*ActorDiedError") as caught:
        relayed(Scripted(*deaths, [LOST]))
    assert caught.value.status == 500


def test_with_no_replica_the_wait_ends_in_a_503():
    with pytest.raises(ApiError, match="no replica came up within 120 s") as caught:
        relayed(Scripted([token(1), LOST], [NoReplica()]))
    assert caught.value.status == 503


def test_a_prefill_moves_to_another_prefill_replica_and_then_to_decode():
    prefill, decode = Scripted([LOST], [NoReplica()]), Scripted([token(1, ends=True)])
    assert relayed(decode, prefill) == [1]
    assert [job.leg.prefill_only for job in prefill.jobs + decode.jobs] == [True, True, False]


def test_a_snapshot_is_passed_on_only_once_every_choice_has_begun():
    first, last = token(1, parcel=PARCEL), [token(3, ends=True), token(4, 1, ends=True)]
    for ending, parcel in ((token(2, 1), PARCEL), (LOST, None)):
        decode = Scripted(last)
        relayed(decode, Scripted([first, ending]), n=2)
        assert [job.parcel for job in decode.jobs] == [parcel]
