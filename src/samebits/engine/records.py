"""What an engine reports of a step, and of itself."""

from dataclasses import KW_ONLY, dataclass, field

from ..execution.reading import SpanResult
from ..scheduling.plan import Plan


@dataclass(frozen=True)
class StepRecord:
    """What one step did. Tokens are counted by request id, over all of a request's choices."""

    grants: dict[str, int] = field(default_factory=dict)
    lookahead: dict[str, int] = field(default_factory=dict)
    preempted: list[str] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    free_blocks: int = 0
    seconds: float = 0.0
    _: KW_ONLY
    drafting_sequences: int = 0
    swapped_sequences: int = 0  # preempted sequences whose cache was saved
    encoded_tiles: int = 0


@dataclass(kw_only=True)
class Stats:
    running: int  # counted in sequences
    waiting: int
    cache_usage: float  # from 0 to 1
    swap_bytes: int
    disk_hits: int  # tokens read from disk since the start
    disk_bytes: int


def record_step(
    plan: Plan,
    results: list[SpanResult],
    accepted: int,
    swapped: int,
    free_blocks: int,
    seconds: float,
) -> StepRecord:
    grants: dict[str, int] = {}
    lookahead: dict[str, int] = {}
    for span in plan.spans:
        name = span.seq.request_id
        grants[name] = grants.get(name, 0) + span.rows
        lookahead[name] = lookahead.get(name, 0) + span.lookahead
    drafts = [len(result.drafts) for result in results if result.drafts]
    return StepRecord(
        grants=grants,
        lookahead=lookahead,
        preempted=list(dict.fromkeys(seq.request_id for seq in plan.preempted)),
        drafted=sum(drafts),
        accepted=accepted,
        free_blocks=free_blocks,
        seconds=seconds,
        drafting_sequences=len(drafts),
        swapped_sequences=swapped,
        encoded_tiles=len(plan.tiles),
    )
