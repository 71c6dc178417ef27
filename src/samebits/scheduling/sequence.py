"""A sequence and the spans in which it is computed."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .cache.keys import UNSALTED, block_keys


class ExitRule(NamedTuple):
    """How deep generated tokens go: to `max_loops`, unless the exit gate lets them out sooner."""

    min_loops: int = 1
    max_loops: int = 1
    threshold: float = 1.0

    @property
    def exits_early(self) -> bool:
        return self.threshold < 1 and self.min_loops < self.max_loops


@dataclass(frozen=True, kw_only=True, eq=False)
class Tile:
    """Positions whose rows come from the image encoder, in one run of it."""

    start: int
    grid: tuple[int, int]  # the rows and columns of its tokens
    digest: bytes  # of all that decides those rows
    image: range  # from the first position of its picture's first tile to the last of the last
    picture: Any  # what the encoder cuts it from
    index: int  # among that picture's tiles
    adapter: bytes | None = None  # its digest

    @property
    def length(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def stop(self) -> int:
        return self.start + self.length


def tile_digests(tiles: tuple[Tile, ...]) -> dict[int, bytes]:
    return {tile.start: tile.digest for tile in tiles}


class ScoredBlock(NamedTuple):
    top: int  # how many of the best tokens each score has
    contents: Any


@dataclass(slots=True)
class Slots:
    """A sequence's recurrent states. The state at a position follows so many tokens."""

    position: int = 0
    current: int | None = None  # the slot of the state at that position; at 0 there is none
    fresh: dict[int, int] = field(default_factory=dict)  # those being written, by position
    provisional: list[int] = field(default_factory=list)  # the positions that it saved last


@dataclass(eq=False, slots=True, weakref_slot=True, kw_only=True)
class Sequence:
    """It has no phases: `computed` catches up with the known tokens, then one more is sampled."""

    request_id: str
    tokens: "array[int]"
    depths: (
        "array[int]"  # loops for each position; under an exit gate, the last token's is undecided
    )
    max_len: int
    rule: ExitRule = field(default_factory=ExitRule)
    priority: int = 0
    key_root: bytes = UNSALTED  # starts the chain of block keys
    cacheable: int = 0  # how many leading positions may enter or come from the prefix index
    adapter: Any = None  # as the back end has it
    tiles: tuple[Tile, ...] = ()
    token_types: tuple[int, ...] = ()  # of a pair of texts, for an encoder
    pooled: range | None = None  # the positions that are read, if it is not to sample
    first_wanted: int | None = None  # the first whose prompt logprob or pooled row is still owed
    scored_top: int | None = None  # while prompt logprobs are owed, how many of the best they have
    followers: "list[Sequence]" = field(default_factory=list)  # choices waiting for this prompt

    prompt_len: int = field(init=False)
    arrival: int = 0
    is_long: bool = False  # for the limits on partial prefills
    computed: int = 0
    draft_computed: int = 0  # the same count for a draft model
    cached: int | None = None  # the prefix hit at first admission
    found: int | None = None  # leading blocks that were in the prefix index at the last look
    # While it runs: a block table for each cache group, by the group's window.
    tables: "dict[int | None, array[int]]" = field(default_factory=dict)
    slots: Slots = field(default_factory=Slots)
    draft_slots: Slots = field(default_factory=Slots)
    junctions: set[int] = field(default_factory=set)  # where other requests part from it
    published: int = 0  # leading blocks that are in the prefix index
    scored: list[ScoredBlock] = field(default_factory=list)  # leading blocks, while scores are owed
    decoding: bool = False  # has sampled since its latest admission
    span: "Span | None" = None  # in flight
    finished: bool = False
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)

    def append(self, token: int, depth: int) -> None:
        """Add a token that the last position produced after `depth` loops."""
        if len(self.depths) < len(self.tokens):
            self.depths.append(depth)
        self.tokens.append(token)
        if not self.rule.exits_early:
            self.depths.append(self.rule.max_loops)

    def hash_prompt(self, block_size: int) -> None:
        """Ahead of time, so that no step waits for it."""
        if blocks := min(self.prompt_len, self.cacheable) // block_size:
            self.key(blocks - 1, block_size)

    def key(self, index: int, block_size: int) -> bytes:
        """Of a full block whose depths are decided."""
        if index >= len(self._keys):
            new = slice(len(self._keys) * block_size, (index + 1) * block_size)
            parent = self._keys[-1] if self._keys else self.key_root
            digests = {x.start - new.start: x.digest for x in self.tiles if x.start >= new.start}
            self._keys += block_keys(
                parent, self.tokens[new], self.depths[new], digests, block_size
            )
        return self._keys[index]


class Span(NamedTuple):
    """Known positions of one sequence to compute: a prefill chunk, a decode or a replay.

    A decode may have room for drafts after its known position.

    Its sequence does not change until the span is committed.
    """

    seq: Sequence
    start: int
    stop: int
    drafts: int = 0
    lookahead: int = 0  # cache slots that it holds beyond `stop`

    @property
    def rows(self) -> int:
        return self.stop - self.start + self.drafts

    @property
    def samples(self) -> bool:
        return self.stop == len(self.seq.tokens) and self.seq.pooled is None
