"""Turns a request's parameters and a sequence's history into the draw for one position."""

import hashlib
from array import array
from collections.abc import Collection, Iterable

import numpy as np

from ..backends.draws import EDIT, Draw
from ..backends.specs import Array
from ..chat.thinking_budget import BudgetCursor
from ..grammars.cursor import GrammarCursor, GrammarState
from ..grammars.masks import Mask, to_mask
from ..params import SamplingParams
from ..scheduling.sequence import Sequence


class TokenRules:
    """The biases and bans that parameters put on tokens.

    They are built once for all prompts and choices.
    """

    def __init__(
        self,
        params: SamplingParams,
        vocab: int,
        ending_ids: Collection[int],
        bad_words: Iterable[list[int]],
    ) -> None:
        self.vocab = vocab
        self.ending = to_mask(ending_ids, vocab)  # the tokens that min_tokens forbids
        self.bias = self.allowed = None
        if bias := params.logit_bias:
            self.bias = _edits(list(bias), shift=list(bias.values()))
        if params.allowed_token_ids:
            self.allowed = to_mask(params.allowed_token_ids, vocab)
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for *beginning, last in bad_words:
            self._banned_after.setdefault(tuple(beginning), []).append(last)
        self._lengths = sorted(set(map(len, self._banned_after)))

    def banned(self, seq: Sequence, drafts: list[int]) -> list[int]:
        """The tokens that would complete a bad word in the output."""
        if not self._lengths:
            return []
        recent = (*seq.tokens[max(seq.prompt_len, len(seq.tokens) - self._lengths[-1]) :], *drafts)
        ends = (recent[len(recent) - length :] for length in self._lengths if length <= len(recent))
        return [token for end in ends for token in self._banned_after.get(end, ())]


class Sampler:
    """Describes the draws of one choice.

    It holds no generator: noise is keyed by noise key, choice, position and token.
    """

    def __init__(
        self,
        params: SamplingParams,
        rules: TokenRules,
        noise_key: int,
        choice: int,
        grammar: GrammarCursor | None = None,
        prediction: "array[int] | None" = None,
        budget: BudgetCursor | None = None,
    ) -> None:
        self._budget = budget
        self.prediction = prediction  # used only for drafts
        self.params, self._rules, self.grammar = params, rules, grammar
        self.top_logprobs = params.logprobs  # None if no logprob is needed, not even the token's
        self._stream = f"{noise_key}/{choice}/".encode()

    def can_judge(self, drafts: list[int]) -> bool:
        return not self.grammar or self.grammar.state(drafts) is not None

    def draw(self, seq: Sequence, drafts: list[int]) -> Draw:
        """The draw for the token that follows the sequence's known tokens and `drafts`.

        If `can_judge(drafts)` is false, the grammar is left out, and the draw is good only for a
        guess.
        """
        params, position = self.params, len(seq.tokens) + len(drafts)
        if params.noise_offset is not None:
            position += params.noise_offset - seq.prompt_len
        key = hashlib.blake2b(self._stream + b"%d" % position, digest_size=8).digest()
        return Draw(
            key=int.from_bytes(key, "little"),
            temperature=params.temperature,
            top_k=max(params.top_k or 0, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            edits=self._edits(seq, drafts),
            allowed=self._allowed(seq, drafts),
        )

    def _edits(self, seq: Sequence, drafts: list[int]) -> Array | None:
        params = self.params
        edits = [] if self._rules.bias is None else [self._rules.bias]
        if params.repetition_penalty != 1:
            occurs = np.zeros(self._rules.vocab, bool)
            occurs[_tokens_from(0, seq, drafts)] = True
            edits.append(_edits(np.flatnonzero(occurs), penalty=params.repetition_penalty))
        if params.presence_penalty or params.frequency_penalty:
            seen, counts = np.unique(_tokens_from(seq.prompt_len, seq, drafts), return_counts=True)
            shifts = -params.presence_penalty - params.frequency_penalty * counts
            edits.append(_edits(seen, shift=shifts))
        if len(edits) > 1:
            return np.concatenate(edits)
        return edits[0] if edits else None

    def _allowed(self, seq: Sequence, drafts: list[int]) -> Mask | None:
        rules, allowed = self._rules, self._rules.allowed
        too_soon = len(seq.tokens) + len(drafts) - seq.prompt_len < self.params.min_tokens
        state = self.grammar and self.grammar.state(drafts)
        if self._budget and (token := self._budget.forced(seq.tokens, drafts)) is not None:
            closing = to_mask([token], rules.vocab)
            if not state or (state.mask & closing).any():  # only a grammar can hold the tag back
                return closing
        if state:
            allowed = self._grammar_mask(state, too_soon)
        elif too_soon:
            allowed = _without(allowed, rules.ending)
        if banned := rules.banned(seq, drafts):
            allowed = _without(allowed, to_mask(banned, rules.vocab))
        return allowed

    def _grammar_mask(self, state: GrammarState, too_soon: bool) -> Mask:
        """The grammar's mask.

        Under min_tokens it forbids stopping only while the grammar allows another token.
        """
        others = state.mask
        if too_soon:
            others = others & ~self._rules.ending
        if self.params.ignore_eos:
            others = others & ~state.grammar.compiler.eos
        return others if others.any() else state.mask


def _without(allowed: Mask | None, forbidden: Mask) -> Mask:
    return ~forbidden if allowed is None else allowed & ~forbidden


def _tokens_from(start: int, seq: Sequence, drafts: list[int]) -> Array:
    tokens = seq.tokens[start:]
    tokens.extend(drafts)
    return np.frombuffer(tokens, np.int32)


def _edits(tokens: list[int] | Array, penalty: float = 1.0, shift: object = 0.0) -> Array:
    edits = np.empty(len(tokens), EDIT)
    edits["token"], edits["penalty"], edits["shift"] = tokens, penalty, shift
    return edits
