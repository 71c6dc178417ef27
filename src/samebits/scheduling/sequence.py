"""A sequence and the spans in which it is computed."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .cache.keys import UNSALTED, block_keys, covering_prompt


class ExitRule(NamedTuple):
    """The loop depth of generated tokens: `max_loops`, unless the exit gate lets a token out
    sooner.
    """

    min_loops: int = 1
    max_loops: int = 1
    threshold: float = 1.0

    @property
    def exits_early(self) -> bool:
        return self.threshold < 1 and self.min_loops < self.max_loops


@dataclass(frozen=True, kw_only=True, eq=False)
class Tile:
    """The positions whose rows come from one run of the image encoder."""

    start: int
    grid: tuple[int, int]  # the rows and columns of its tokens
    digest: bytes  # a hash of all that decides the tile's rows
    image: range  # the positions of all the picture's tiles
    picture: Any  # the picture that the encoder cuts the tile from
    index: int  # the tile's number within its picture
    adapter: bytes | None = None  # the adapter's digest

    @property
    def length(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def stop(self) -> int:
        return self.start + self.length


def tile_digests(tiles: tuple[Tile, ...]) -> dict[int, bytes]:
    return {tile.start: tile.digest for tile in tiles}


class ScoredBlock(NamedTuple):
    top: int  # how many top logprobs each score has
    contents: Any


@dataclass(slots=True)
class Slots:
    """A sequence's recurrent state slots. The state at position p is the state after p tokens."""

    position: int = 0
    current: int | None = None  # the slot of the state at that position; at 0 there is none
    fresh: dict[int, int] = field(default_factory=dict)  # slots being written, by position
    provisional: list[int] = field(default_factory=list)  # the positions of its latest saved states


@dataclass(eq=False, slots=True, weakref_slot=True, kw_only=True)
class Sequence:
    """A choice as the scheduler sees it.

    It has no phases: `computed` catches up with the known tokens, and then one more is sampled.
    """

    request_id: str
    tokens: "array[int]"
    # Each position's loops. Under an exit gate, the last token's are undecided.
    depths: "array[int]"
    max_len: int
    rule: ExitRule = field(default_factory=ExitRule)
    priority: int = 0
    key_root: bytes = UNSALTED  # starts the chain of block keys
    cacheable: int = 0  # how many leading positions may enter or come from the prefix index
    adapter: Any = None  # the back end's adapter object
    tiles: tuple[Tile, ...] = ()
    has_two_way_prompt: bool = False  # whether the prompt's rows all see each other
    token_types: tuple[int, ...] = ()  # an encoder's segment ids for a pair of texts
    pooled: range | None = None  # the positions to pool; None if it samples
    first_wanted: int | None = None  # the first position whose prompt logprob or pooled row is owed
    scored_top: int | None = None  # the top logprobs that each owed prompt logprob needs
    followers: "list[Sequence]" = field(default_factory=list)  # choices waiting for this prompt

    prompt_len: int = field(init=False)
    arrival: int = 0
    is_long: bool = False  # for the limits on partial prefills
    computed: int = 0
    draft_computed: int = 0  # the draft model's computed count
    cached: int | None = None  # the prefix hit at first admission
    found: int | None = None  # leading blocks found in the prefix index at the last look
    # While it runs: a block table for each cache group, by the group's window.
    tables: "dict[int | None, array[int]]" = field(default_factory=dict)
    slots: Slots = field(default_factory=Slots)
    draft_slots: Slots = field(default_factory=Slots)
    junctions: set[int] = field(default_factory=set)  # positions where other requests branch off
    published: int = 0  # leading blocks that are in the prefix index
    scored: list[ScoredBlock] = field(default_factory=list)  # leading blocks' scores, while owed
    decoding: bool = False  # has sampled since its latest admission
    span: "Span | None" = None  # the span that is in flight
    finished: bool = False
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        if self.has_two_way_prompt:
            self.key_root = covering_prompt(self.key_root, self.tokens)

    @property
    def two_way_runs(self) -> list[range]:
        """The runs of positions that see each other, in a layer that has such runs.

        No span ends inside one. A span may start inside, since its keys cover the whole run.
        """
        return (
            [range(self.prompt_len)] if self.has_two_way_prompt else [x.image for x in self.tiles]
        )

    def append(self, token: int, depth: int) -> None:
        """Add a token that the last position produced after `depth` loops."""
        if len(self.depths) < len(self.tokens):
            self.depths.append(depth)
        self.tokens.append(token)
        if not self.rule.exits_early:
            self.depths.append(self.rule.max_loops)

    def hash_prompt(self, block_size: int) -> None:
        """Compute the prompt's block keys now, so that no step waits for them."""
        if blocks := min(self.prompt_len, self.cacheable) // block_size:
            self.key(blocks - 1, block_size)

    def key(self, index: int, block_size: int) -> bytes:
        """The key of a full block whose depths are decided."""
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
