"""Turns a request's parameters and a sequence's history into the draw for one position."""

import functools
import hashlib
from collections.abc import Collection

import numpy as np

from ...backends.draws import EDIT, Draw
from ...backends.ops import Array
from ...params import SamplingParams
from ...scheduling.sequence import Sequence
from .grammar import GrammarState, Mask, to_mask


class Sampler:
    """Holds no generator: the noise is keyed by seed, choice, position and token."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        choice: int,
        stop_ids: Collection[int],
        vocab: int,
        grammar: GrammarState | None = None,
    ) -> None:
        self.params = params
        self._stream = f"{seed}/{choice}/".encode()
        self._stop_ids = [token for token in stop_ids if token < vocab]
        self._bias = self._allowed = None
        if params.logit_bias:
            self._bias = _edits(params.logit_bias, shift=list(params.logit_bias.values()))
        if params.allowed_token_ids:
            self._allowed = to_mask(params.allowed_token_ids, vocab)
        self._stops = to_mask(stop_ids, vocab) if grammar else 0
        self._grammar, self._consumed = grammar, 0

    def draw(self, seq: Sequence, drafts: list[int]) -> Draw:
        """The draw for the token that follows the sequence's known tokens and `drafts`."""
        params, position = self.params, len(seq.tokens) + len(drafts)
        key = hashlib.blake2b(self._stream + b"%d" % position, digest_size=8).digest()
        edits = [] if self._bias is None else [self._bias]
        if params.repetition_penalty != 1:
            seen = np.unique(np.array([*seq.tokens, *drafts], np.int32))
            edits.append(_edits(seen, penalty=params.repetition_penalty))
        if params.presence_penalty or params.frequency_penalty:
            output = np.array([*seq.tokens[seq.prompt_len :], *drafts], np.int32)
            seen, counts = np.unique(output, return_counts=True)
            edits.append(
                _edits(seen, shift=-params.presence_penalty - params.frequency_penalty * counts)
            )
        too_soon, allowed = position - seq.prompt_len < params.min_tokens, self._allowed
        if self._grammar:
            allowed = self._grammar_mask(self._state_after(seq, drafts), too_soon)
        elif too_soon:
            edits.append(_edits(self._stop_ids, shift=-np.inf))
        return Draw(
            key=int.from_bytes(key, "little"),
            temperature=params.temperature,
            top_k=max(params.top_k or 0, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            edits=np.concatenate(edits) if edits else None,
            allowed=allowed,
        )

    def grammar_error(self, seq: Sequence, drafts: list[int]) -> str:
        return self._state_after(seq, drafts).error if self._grammar else ""

    def _state_after(self, seq: Sequence, drafts: list[int]) -> GrammarState:
        assert self._grammar
        for token in seq.tokens[seq.prompt_len + self._consumed :]:
            self._grammar, self._consumed = self._grammar.after(token), self._consumed + 1
        return functools.reduce(GrammarState.after, drafts, self._grammar)

    def _grammar_mask(self, state: GrammarState, too_soon: bool) -> Mask:
        """Stopping is put off only for as long as the grammar allows something else."""
        others = state.mask
        if too_soon:
            others = others & ~self._stops
        if self.params.ignore_eos:
            others = others & ~state.grammars.eos
        return others if others.any() else state.mask


def _edits(tokens: Collection[int] | Array, penalty: float = 1.0, shift: object = 0.0) -> Array:
    edits = np.empty(len(tokens), EDIT)
    edits["token"] = tokens if isinstance(tokens, np.ndarray) else list(tokens)
    edits["penalty"], edits["shift"] = penalty, shift
    return edits
