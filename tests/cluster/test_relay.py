"""Faults that would take minutes to stage with real replicas, played by scripted ones."""

import asyncio

import pytest

from samebits import SamplingParams
from samebits.cluster.messages import SnapshotRef, Update
from samebits.cluster.relay import NoReplica, Relay, ReplicaLost
from samebits.intake.checked import CheckedRequest
from samebits.server.errors import ApiError
from samebits.worker.messages import Delta

SNAPSHOT, LOST = SnapshotRef("reference", 1), ReplicaLost("ActorDiedError")


def token(value, choice=0, ends=False, snapshot_ref=None):
    reason = "stop" if ends else None
    gained = {"token_ids": [value], "text": "", "exit_loops": [2], "finish_reason": reason}
    return Update([Delta(job="", prompt=0, choice=choice, first=False, **gained)], snapshot_ref)


class Scripted:
    role, up = "scripted", True

    def __init__(self, *runs):
        self._runs, self.assignments = list(runs), []

    async def run(self, assignment, timeout):
        self.assignments.append(assignment)
        for event in self._runs.pop(0):
            if isinstance(event, Exception):
                raise event
            yield event


def relayed(decode, prefill=None, n=1):
    async def collect():
        request = CheckedRequest(
            tokens=[5] * 8, params=SamplingParams(n=n), rules=None, seed=0, noise_key=0
        )
        batches = await Relay(decode, prefill, 8).submit("job", [request], 0)
        return [delta.token_ids[0] async for batch in batches for delta in batch]

    return asyncio.run(collect())


def test_three_failovers_are_survived_and_a_fourth_is_an_error():
    deaths = [[token(value), LOST] for value in (1, 2, 3)]
    decode = Scripted(*deaths, [token(4, ends=True), LOST])
    assert relayed(decode) == [1, 2, 3, 4]
    assert decode.assignments[-1].resume.history == ([(1, 2), (2, 2), (3, 2)],)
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
    assert [
        assignment.resume.prefill_only for assignment in prefill.assignments + decode.assignments
    ] == [True, True, False]


def test_a_snapshot_is_passed_on_only_once_every_choice_has_begun():
    first, last = token(1, snapshot_ref=SNAPSHOT), [token(3, ends=True), token(4, 1, ends=True)]
    for ending, snapshot_ref in ((token(2, 1), SNAPSHOT), (LOST, None)):
        decode = Scripted(last)
        relayed(decode, Scripted([first, ending]), n=2)
        assert [assignment.snapshot_ref for assignment in decode.assignments] == [snapshot_ref]
