"""Divides a batch's rows into the tiles that attention computes together.

A tile is consecutive rows of one span. Short spans whose block tables begin alike are linked into a
team, which reads the shared keys and values once for all its rows. Neither changes any sum.
"""

from ..runtime.jit import helper
from ..runtime.simd import Ptr, as_int32

# The plan has these columns for each row of the batch.
SEES_FROM, SEES_TO, POSITION = 0, 1, 2  # the range of positions that the row sees, and its own
# The other columns count only in a tile's first row.
TILE_ROWS = 3  # the tile's rows, or 0 if no tile starts here
NEXT = 4  # the first row of the team's next tile, or NONE
SHARED = 5  # how many leading positions the team shares, or FOLLOWS if another tile leads it
COLUMNS = 6
NONE = FOLLOWS = -1

MIN_SHARED = 64  # a shorter prefix is not worth a team
LOOK_AHEAD = 256  # how many later spans a span is compared with
SCRATCH_BYTES = 4 * LOOK_AHEAD


def plan_tiles(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    span_starts: Ptr,
    positions: Ptr,
    kv_layers: Ptr,
    tables: Ptr,
    blocks: Ptr,
    block_size: int,
    behind: int,
    ahead: int,
    last_seen: Ptr,
    tile_rows: int,
    team_rows: int,
    plan: Ptr,
    stride: int,
) -> None:
    """Write the plan. A long span is cut at the positions that are multiples of `tile_rows`.

    A row sees up to `behind` positions before its own. It sees up to `ahead` after it, or up to
    its `last_seen` if that is later.
    """
    spans = 0
    while span_starts[spans] < rows:
        start, stop = span_starts[spans], span_starts[spans + 1]
        for top in range(start, stop):
            entry, within = plan + top * stride, positions[top] % tile_rows
            if stop - start <= tile_rows:
                entry[TILE_ROWS] = stop - start if top == start else 0
            else:
                entry[TILE_ROWS] = (
                    min(stop - top, tile_rows - within) if top == start or not within else 0
                )
            entry[SEES_FROM], entry[POSITION] = max(positions[top] - behind, 0), positions[top]
            last = max(positions[top] + ahead, last_seen[top])
            entry[SEES_TO] = min(last, positions[stop - 1]) + 1
            entry[NEXT], entry[SHARED] = NONE, 0
        spans += 1
    paging = (positions, kv_layers, tables, blocks, block_size)
    for span in range(spans):
        count = span_starts[span + 1] - span_starts[span]
        if count < team_rows and plan[span_starts[span] * stride + SHARED] != FOLLOWS:
            later = min(spans - span - 1, LOOK_AHEAD)
            _form_team(span_starts + span, later, team_rows - count, paging, plan, stride, scratch)


@helper
def _form_team(
    span_starts: Ptr,
    later: int,
    room: int,
    paging: tuple[Ptr, Ptr, Ptr, Ptr, int],
    plan: Ptr,
    stride: int,
    scratch: Ptr,
) -> None:
    """Link the first span with later ones, of up to `room` rows in all.

    A span joins only if it shares nearly as much as the best one does. Otherwise a common system
    prompt would cut short what the samples of one long prompt share.
    """
    leader, lengths, best = span_starts[0], as_int32(scratch), 0
    for other in range(later):
        top = span_starts[other + 1]
        is_free = span_starts[other + 2] - top <= room and plan[top * stride + SHARED] != FOLLOWS
        lengths[other] = _shared_positions(leader, top, paging) if is_free else 0
        best = max(best, lengths[other])
    last, shared = leader, best
    for other in range(later):
        top = span_starts[other + 1]
        count = span_starts[other + 2] - top
        if lengths[other] >= max(best - best // 4, MIN_SHARED) and count <= room:
            plan[last * stride + NEXT], plan[top * stride + SHARED] = top, FOLLOWS
            last, shared, room = top, min(shared, lengths[other]), room - count
    if last != leader:
        plan[leader * stride + SHARED] = shared


@helper
def _shared_positions(one: int, other: int, paging: tuple[Ptr, Ptr, Ptr, Ptr, int]) -> int:
    """How many leading positions two rows read from the same blocks, in whole vectors of 16."""
    positions, kv_layers, tables, blocks, block_size = paging
    if kv_layers[one] != kv_layers[other]:
        return 0
    count, most = 0, min(positions[one], positions[other]) // block_size
    while count < most and blocks[tables[one] + count] == blocks[tables[other] + count]:
        count += 1
    return count * block_size // 16 * 16
