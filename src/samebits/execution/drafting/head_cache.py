"""A draft head's cache, which follows the target's as its spans land.

It is addressed by the target's full-attention block table, so a prefix hit brings it along. A
block's contents depend only on the tokens that the block's key covers.
"""

from collections import abc
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...backends.shapes import TensorShape, trace_stage
from ...backends.specs import Array, Tensor
from ...layers.draft_head import DraftHead
from ...scheduling.sequence import Sequence
from ..encoder import locate
from ..executor import Computed
from ..flight import Flight
from ..runner import Runner


@dataclass(eq=False)
class _Backlog:
    """A sequence's latest positions, which the target has computed and the head has not."""

    tables: Any  # the sequence's, which are replaced when it loses its blocks
    start: int
    tokens: list[int] = field(default_factory=list)
    tapped: list[Tensor] = field(default_factory=list)

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class HeadCache:
    """The head's keys and values, and for each block the state of its latest position.

    The head's next row needs that state, and a prefix hit could not compute it again.
    """

    def __init__(self, head: DraftHead, runner: Runner, num_blocks: int, identity: str) -> None:
        """`runner` runs the head, and `identity` is a hash of the head's weights and settings."""
        self.runner, self.identity, self._width = runner, identity, head.width
        self._backend, self._size = runner.backend, runner.config.block_size
        state_of = trace_stage(head.state_of, TensorShape(head.tapped_width))
        self._state_of = self._backend.stage(state_of, {})
        self._states = self._backend.empty(num_blocks, head.width)
        self._backlogs = WeakKeyDictionary[Sequence, _Backlog]()
        self._caches = {f"cache {nth}": x for nth, x in enumerate(runner.caches.kv.values())}
        samples = {name: cache.read([0]) for name, cache in self._caches.items()}
        fields = [(name, x.dtype, x.shape[1:]) for name, x in samples.items()]
        self.block_dtype = np.dtype([("state", np.float32, (head.width,)), *fields])

    def observe(self, landed: list[Computed]) -> None:
        """Take in a step's positions.

        They wait for the next draft, unless they fill a block, which others may then share.
        """
        filling = []
        for span, tokens, tapped in landed:
            backlog = self._backlog(span.seq, span.start)
            backlog.tokens += tokens
            backlog.tapped.append(self._backend.concat(tapped))  # a copy
            if backlog.stop // self._size > backlog.start // self._size:
                filling.append(span.seq)
        if filling:
            self._catch_up({seq: self._backlogs[seq] for seq in filling}, ahead=0)

    def last_states(self, seqs: list[Sequence]) -> Tensor:
        """The head's output for the last token of each of these decoding sequences."""
        return self._catch_up({seq: self._backlog(seq, seq.computed) for seq in seqs}, ahead=1)

    def flight(self, seq: Sequence, start: int, tokens: list[int], previous: Tensor) -> Flight:
        """A flight of the head, with the last row wanted.

        Each row of `previous` is the state of the position before that row's own.
        """
        return Flight(
            tokens=tokens,
            start=start,
            tables=dict.fromkeys(self.runner.trace.windows, seq.tables[None]),
            depths=[1] * len(tokens),
            first_wanted=len(tokens) - 1,
            locate=partial(locate, seq.tiles) if seq.tiles else None,
            state=[previous],
        )

    def settle(self, seq: Sequence) -> None:
        """Bring a sequence's last block up to date, so that it can be read."""
        if (backlog := self._backlog(seq, seq.computed)).tokens:
            self._catch_up({seq: backlog}, ahead=0)

    def read(self, blocks: abc.Sequence[int]) -> Array:
        """A host copy of whole blocks, as records of `block_dtype`."""
        contents = np.empty(len(blocks), self.block_dtype)
        contents["state"] = self._backend.download(self._states[list(blocks)], self._width)
        for name, cache in self._caches.items():
            contents[name] = cache.read(blocks)
        return contents

    def write(self, blocks: abc.Sequence[int], contents: Array | None) -> None:
        """Put back what `read` returned. Without that, zeros make the drafts somewhat worse."""
        contents = np.zeros(len(blocks), self.block_dtype) if contents is None else contents
        self._states[list(blocks)] = self._backend.upload(contents["state"])
        for name, cache in self._caches.items():
            cache.write(blocks, contents[name])

    def discard(self) -> None:
        self.runner.caches.discard()
        self._backend.discard([self._states])

    def _backlog(self, seq: Sequence, stop: int) -> _Backlog:
        """The backlog that ends at `stop`. One from before a preemption or a failure is dropped."""
        backlog = self._backlogs.get(seq)
        if not backlog or backlog.tables is not seq.tables or backlog.stop != stop:
            backlog = self._backlogs[seq] = _Backlog(seq.tables, stop)
        return backlog

    def _catch_up(self, backlogs: dict[Sequence, _Backlog], ahead: int) -> Tensor:
        """Compute these backlogs, and `ahead` further known tokens of each sequence.

        Returns the output of each one's last row, if `ahead` is 1.
        """
        size, concat = self._size, self._backend.concat
        # A state within a block is about to be replaced. One at a block's end may be about to be
        # written, for another sequence of this very step.
        before = {seq: self._state_before(seq, x) for seq, x in backlogs.items() if x.start % size}
        states = self._store_states({seq: x for seq, x in backlogs.items() if x.tokens})
        flights = []
        for seq, backlog in backlogs.items():
            first = before[seq] if seq in before else self._state_before(seq, backlog)
            tokens = backlog.tokens + seq.tokens[backlog.stop : backlog.stop + ahead].tolist()
            previous = concat([first, states[seq]])[: len(tokens)] if seq in states else first
            flights.append(self.flight(seq, backlog.start, tokens, previous))
            flights[-1].first_wanted = len(backlog.tokens)
            self._backlogs[seq] = _Backlog(seq.tables, backlog.stop)
        self.runner.clear()  # an interrupted step may have left rows behind
        return self.runner.run(flights)[1]

    def _state_before(self, seq: Sequence, backlog: _Backlog) -> Tensor:
        if not backlog.start:
            return self._backend.upload(np.zeros((1, self._width), np.float32))
        return self._states[[seq.tables[None][(backlog.start - 1) // self._size]]]

    def _store_states(self, backlogs: dict[Sequence, _Backlog]) -> dict[Sequence, Tensor]:
        """Compute the states of these backlogs, and keep each block's latest."""
        if not backlogs:
            return {}
        tapped = self._backend.concat([x for backlog in backlogs.values() for x in backlog.tapped])
        [states], size = self._state_of(None, tapped), self._size
        by_sequence, latest, row = {}, {}, 0
        for seq, backlog in backlogs.items():
            for index in range(backlog.start // size, (backlog.stop - 1) // size + 1):
                last = min((index + 1) * size, backlog.stop) - 1
                latest[seq.tables[None][index]] = row + last - backlog.start
            by_sequence[seq] = states[row : row + len(backlog.tokens)]
            row += len(backlog.tokens)
        self._states[list(latest)] = states[list(latest.values())]
        return by_sequence
