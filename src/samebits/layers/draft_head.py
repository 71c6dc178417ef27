"""What every draft head is: a small model that guesses a token from its target's inner rows."""

from abc import abstractmethod

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Array, Matrix, Tensor
from .model import Model
from .taps import Taps


class DraftHead(Model):
    """A model whose row at position i is made of token i, and of the state of position i - 1.

    A known position's state is `state_of` the target's tapped row. A drafted position's state is
    the head's own output there. All the work is in the coda, which drops the unwanted rows.
    """

    taps: Taps
    tapped_width: int
    width: int  # of a state
    own_embedding: Matrix | None = None
    own_unembedding: Matrix | None = None
    tokens: Array | None = None  # the target's token for each logit, if the head has only some

    def attach(self, target: Model) -> None:
        """Take from the target the tables that the head lacks."""
        self.embedding, self.max_len = self.own_embedding or target.embedding, target.max_len
        self.unembedding = self.own_unembedding or target.unembedding

    def state_of(self, ops: Ops, tapped: Tensor) -> tuple[Tensor]:
        return (tapped,)

    @abstractmethod
    def advance(self, ops: Ops, embedded: Tensor, previous: Tensor) -> Tensor:
        """Each row's state, from its token's embedding and the previous position's state."""

    def finish(self, ops: Ops, state: Tensor) -> Tensor:
        """The hidden rows that the logits are made of."""
        return state

    def initial_state(self, positions: Array, noise: bool) -> tuple[Array, ...]:
        return (np.zeros((len(positions), self.width), np.float32),)

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        return ()

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor, ...]:
        return ()

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (self.advance(ops, ops.embed(self.embedding), state[0]),)

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        return super().head(ops, self.finish(ops, x))
