"""Turns a request's parameters and a sequence's history into the draw for one position."""

import hashlib
from collections.abc import Collection, Iterable

import numpy as np

from ..backends.base import EDIT, Array, Draw
from ..params import SamplingParams
from ..scheduling.sequence import Sequence


class Sampler:
    """Holds no generator: the noise is keyed by seed, choice, position and token."""

    def __init__(
        self, params: SamplingParams, seed: int, choice: int, stop_ids: Collection[int], vocab: int
    ) -> None:
        self.params = params
        self._stream = f"{seed}/{choice}/".encode()
        self._stop_ids = [token for token in stop_ids if token < vocab]
        self._bias = (
            _edits(params.logit_bias, shift=list(params.logit_bias.values()))
            if params.logit_bias
            else None
        )
        self._allowed = _bits(params.allowed_token_ids, vocab) if params.allowed_token_ids else None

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
        if position - seq.prompt_len < params.min_tokens:
            edits.append(_edits(self._stop_ids, shift=-np.inf))
        return Draw(
            int.from_bytes(key, "little"),
            params.temperature,
            max(params.top_k or 0, 0),
            params.top_p,
            params.min_p,
            np.concatenate(edits) if edits else None,
            self._allowed,
        )


def _edits(tokens: Collection[int] | Array, penalty: float = 1.0, shift: object = 0.0) -> Array:
    edits = np.empty(len(tokens), EDIT)
    edits["token"] = tokens if isinstance(tokens, np.ndarray) else list(tokens)
    edits["penalty"], edits["shift"] = penalty, shift
    return edits


def _bits(tokens: Iterable[int], vocab: int) -> Array:
    allowed = np.zeros(-(-vocab // 32) * 32, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)
