"""Which spans attention links into teams. `tests/ops/test_attend.py` checks their bits."""

import numpy as np
from support.ops import Span, batch_of

from samebits.backends.batch import POSITIONS, CacheGroup, Paging
from samebits.backends.cpu.kernels import tiling
from samebits.backends.cpu.runtime.program import run_once
from samebits.backends.cpu.runtime.threads import Threads

COLUMNS = [POSITIONS, *Paging.of(CacheGroup(1, 8, None))]


def decode(shared_blocks, name, rows=1, kv_layer=0):
    """A span at position 500, whose table begins with so many common blocks of 16."""
    table = [*range(shared_blocks), *range(100 * name, 100 * name + 40)]
    return Span(range(500, 500 + rows), table, kv_layer)


def teams(spans, team_rows=8):
    """Each team's shared positions, by the first rows of its spans."""
    batch = batch_of(COLUMNS, spans)
    plan = np.empty((batch.rows, tiling.COLUMNS), np.int32)
    columns = [batch.columns[column] for column in COLUMNS]
    causal, tiles = (10_000, 0, batch.columns[POSITIONS]), (16, team_rows)
    arguments = (batch.rows, batch.starts, *columns, 16, *causal, *tiles, plan, tiling.COLUMNS)
    run_once(Threads(1), tiling.plan_tiles, 1, *arguments, scratch_bytes=tiling.SCRATCH_BYTES)
    found = {}
    for leader in np.flatnonzero(plan[:, tiling.SHARED] > 0):
        tops = [leader]
        while plan[tops[-1], tiling.NEXT] != tiling.NONE:
            tops.append(plan[tops[-1], tiling.NEXT])
        found[tuple(tops)] = plan[leader, tiling.SHARED]
    return found


def test_spans_team_up_wherever_they_stand_and_up_to_the_cap():
    spans = [decode(20, 1), decode(0, 2), decode(20, 3, rows=2), decode(18, 4), decode(20, 5)]
    assert teams(spans) == {(0, 2, 4, 5): 18 * 16}
    assert teams(spans, team_rows=3) == {(0, 2): 20 * 16, (4, 5): 18 * 16}


def test_a_short_common_prefix_does_not_cut_a_long_one():
    spans = [decode(30, 1), decode(5, 2), decode(30, 3), decode(5, 4)]
    assert teams(spans) == {(0, 2): 30 * 16, (1, 3): 5 * 16}


def test_no_team_forms_across_loops_or_for_a_few_positions():
    assert not teams([decode(20, 1), decode(20, 2, kv_layer=3)])
    assert not teams([decode(3, 1), decode(3, 2)])
