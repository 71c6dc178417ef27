"""Values come back whole, share what they have in common, and leave nothing behind."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.journal import chunks
from samebits.journal.database import Database, RecordError


@pytest.fixture
def connection():
    with Database.in_memory(2**30).writing() as connection:
        yield connection


def size(connection):
    return connection.execute("SELECT total(length(data)) FROM chunks").fetchone()[0]


PIECES = st.tuples(st.binary(max_size=30), st.sampled_from([1, 9, 700]))
VALUES = st.lists(PIECES, max_size=5).map(lambda pieces: b"".join(x * n for x, n in pieces))


@settings(max_examples=40)
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_values_come_back_until_they_are_released(values):
    with Database.in_memory(2**30).writing() as connection:
        values = [*values, b"".join(values), values[0]]
        digests = [chunks.put(connection, value[:5], value[5:]) for value in values]
        while values:
            assert [chunks.get(connection, digest) for digest in digests] == values
            chunks.release(connection, digests.pop(0)), values.pop(0)
        assert not connection.execute("SELECT * FROM chunks").fetchall()


@pytest.mark.parametrize("place", [0, 1_200_000, 2_500_000])
def test_an_insertion_anywhere_adds_little(connection, place):
    value = random.Random(0).randbytes(2_500_000)
    chunks.put(connection, value)
    before, edited = size(connection), value[:place] + b"new" + value[place:]
    assert chunks.get(connection, chunks.put(connection, edited)) == edited
    assert 0 < size(connection) - before < 12_000


def test_damage_is_noticed(connection):
    digest = chunks.put(connection, random.Random(0).randbytes(9000))
    connection.execute(
        "UPDATE chunks SET data = (SELECT data FROM chunks WHERE rowid = 1) WHERE rowid = 2"
    )
    with pytest.raises(RecordError, match="damaged"):
        chunks.get(connection, digest)
