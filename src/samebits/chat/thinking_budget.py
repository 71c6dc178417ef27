"""Enforces `thinking_token_budget`: once it is spent, only the end of the reasoning may follow.

The rule is a function of the tokens alone, so drafts and preemption cannot change it.
"""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..text.tokenizer import Tokenizer
from .formats import ReplyFormat, Thinking, opening_phase


class Progress(NamedTuple):
    """How far an output has come through its reasoning."""

    phase: str  # "reasoning", "answer", or "open" while reasoning may still begin
    spent: int = 0  # tokens of reasoning so far
    closed: int = 0  # tokens of the forced end tag so far
    tail: bytes = b""  # the latest text, in which a tag may have begun


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    tokens: int
    start_tag: bytes
    end_tag: bytes
    closing: tuple[int, ...]  # the end tag's tokens
    recurs: bool  # whether reasoning may begin anywhere, and not only at the start of a reply
    first: Progress  # where the prompt leaves off

    @classmethod
    def after(cls, prompt: list[int], tokens: int, form: ReplyFormat, tokenizer: Tokenizer) -> Self:
        """The budget for the output of a prompt. Reasoning that the prompt has begun counts."""
        if not tokenizer.present:
            raise ValueError("thinking_token_budget needs a tokenizer.json, and there is none")
        tags = form.calls.channel_thinking or form.thinking
        recurs = form.has_channels or bool(tags.label)
        if (spent := _unclosed_reasoning(prompt, tags, tokenizer)) is not None:
            first = Progress("reasoning", spent)
        else:
            may_think = recurs or opening_phase(tokenizer, prompt, form, True) == "open"
            first = Progress("open" if may_think else "answer")
        return cls(
            tokens=tokens,
            start_tag=tags.start.encode(),
            end_tag=tags.end.encode(),
            closing=tuple(tokenizer.encode(tags.end, add_special_tokens=False)),
            recurs=recurs,
            first=first,
        )

    def forced(self, progress: Progress) -> int | None:
        """The token that must come next, if the budget is spent."""
        if progress.phase != "reasoning" or progress.spent < self.tokens:
            return None
        return self.closing[progress.closed]

    def advance(self, progress: Progress, token: int, text: bytes) -> Progress:
        phase, spent, closed, tail = progress
        tail += text
        if phase == "reasoning":
            closed = closed + 1 if token == self.forced(progress) else 0
            if self.end_tag in tail or closed == len(self.closing):
                return Progress("open" if self.recurs else "answer", spent)
            return Progress(phase, spent + 1, closed, tail[-len(self.end_tag) :])
        if self.recurs:
            if self.start_tag in tail:
                return Progress("reasoning", spent)
            return Progress(phase, spent, tail=tail[-len(self.start_tag) :])
        if phase == "open" and (tail := tail.lstrip()).startswith(self.start_tag):
            return Progress("reasoning")
        may_begin = phase == "open" and self.start_tag.startswith(tail)
        return Progress("open", tail=tail) if may_begin else Progress("answer")


class BudgetCursor:
    """Where one sequence stands in its budget."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer, prompt_len: int) -> None:
        self._budget, self._tokenizer = budget, tokenizer
        self._progress, self._position = budget.first, prompt_len

    def forced(self, known: abc.Sequence[int], drafts: list[int]) -> int | None:
        """The token that must follow a sequence's known tokens and these drafts, if any."""
        self._progress = self._after(self._progress, known[self._position :])
        self._position = len(known)
        return self._budget.forced(self._after(self._progress, drafts))

    def _after(self, progress: Progress, tokens: abc.Sequence[int]) -> Progress:
        for token in tokens:
            progress = self._budget.advance(progress, token, self._tokenizer.token_bytes(token))
        return progress


def _unclosed_reasoning(prompt: list[int], tags: Thinking, tokenizer: Tokenizer) -> int | None:
    """How many of a prompt's tokens follow a start tag that its last turn leaves open, or None."""
    start, end, text = tags.start.encode(), tags.end.encode(), b""
    counts: list[int] = []  # for each byte of `text`, how many tokens follow the byte's token
    for count, token in enumerate(reversed(prompt)):
        piece = tokenizer.token_bytes(token)
        text = piece + text[: len(start) + len(end)]
        counts = ([count] * len(piece) + counts)[: len(text)]
        if (found := text.rfind(start)) > text.rfind(end):
            return counts[found + len(start) - 1]
        if end in text or (token in tokenizer.special and piece not in start):
            return None  # a special token ends a turn, so a tag before it was only mentioned
    return None
