"""Follows an output through its grammar."""

import contextlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..chat.formats import THINK, ReplyFormat, Thinking
from ..scheduling.sequence import Sequence
from ..util.errors import EngineError, RequestError
from .compiler import CompiledGrammar
from .limits import TOKEN_SECONDS
from .masks import Mask
from .matchers import NextMask
from .sandbox import Matcher, TooCostly

TOO_COSTLY = (
    f"the grammar failed: one token went past the limits of {TOKEN_SECONDS} s of CPU time, "
    "memory or the stack's depth"
)


@dataclass
class GrammarState:
    """A point in an output's grammar.

    It is immutable, so trying a draft leaves nothing to roll back.
    """

    grammar: CompiledGrammar
    phase: str  # "reasoning", "answer", or "open" while the model may still begin to reason
    next_mask: NextMask
    matcher: Matcher | None = None  # none before the answer's first token
    tail: bytes = b""  # the end of the reasoning so far
    failure: RequestError | EngineError | None = None
    thinking: Thinking = THINK
    following: dict[int, "GrammarState"] = field(default_factory=dict, init=False)

    @property
    def mask(self) -> Mask:
        compiler = self.grammar.compiler
        if self.phase == "reasoning":
            return compiler.unfinished
        mask = compiler.read_mask(self.next_mask)
        return mask | compiler.mask_of(self.thinking.start) if self.phase == "open" else mask

    @property
    def is_complete(self) -> bool:
        return bool((self.mask & self.grammar.compiler.eos).any())

    def may_stop_at(self, token: int, kept: bool) -> bool:
        """Whether the output would be complete, with or without that token in its text."""
        if kept and self.phase != "reasoning":
            return token in self.next_mask.completing
        return self.is_complete

    def after(self, token: int) -> "GrammarState":
        if token not in self.following:
            self.following[token] = self._advance(token)
        return self.following[token]

    def _advance(self, token: int) -> "GrammarState":
        data = self.grammar.compiler.tokenizer.token_bytes(token)
        if self.phase == "reasoning":
            ended = self.thinking.end.encode() in self.tail + data
            return replace(
                self,
                phase="answer" if ended else "reasoning",
                tail=(self.tail + data)[-len(self.thinking.end) :],
            )
        if self.phase == "open" and data == self.thinking.start.encode():
            return replace(self, phase="reasoning")
        matcher, next_mask = self.grammar.advance(self.matcher, token)
        failure = (
            RequestError(f"the grammar failed: {next_mask.error}") if next_mask.error else None
        )
        return GrammarState(self.grammar, "answer", next_mask, matcher, failure=failure)


class GrammarCursor:
    """Where one sequence stands in a grammar, which starts after any reasoning."""

    def __init__(
        self, grammar: CompiledGrammar, seq: Sequence, phase: str, form: ReplyFormat
    ) -> None:
        self.grammar, self.seq, self._thinking = grammar, seq, form.thinking
        self._phase = "answer" if form.has_channels else phase  # the grammar has the channels
        self._lock = threading.Lock()
        self.rewind()

    @property
    def behind(self) -> bool:
        return self._position < len(self.seq.tokens)

    def rewind(self) -> None:
        """Go back to the start of the output, which also releases the grammar's process."""
        self._state = GrammarState(
            self.grammar, self._phase, self.grammar.first_mask, thinking=self._thinking
        )
        self._position = self.seq.prompt_len

    def catch_up(self) -> None:
        """Follow the sequence's known tokens. It may take a while, so any thread may do it."""
        with self._lock:
            try:
                self._follow()
            except TooCostly:  # another output may have ended the process
                self._follow_afresh()
            except EngineError as error:
                self._fail(error)
            if self.seq.finished:
                self.rewind()

    def state(self, drafts: Iterable[int] = ()) -> GrammarState | None:
        """The state after the known tokens and `drafts`.

        None if the grammar is too slow to follow drafts.
        """
        if self.behind:
            self.catch_up()
        state = self._state
        with contextlib.suppress(TooCostly, EngineError):
            for token in drafts:
                if token not in state.following and not self.grammar.is_quick:
                    return None
                state = state.after(token)
            return state
        return None

    def _follow(self) -> None:
        while self.behind and not self.seq.finished:
            self._state = self._state.after(self.seq.tokens[self._position])
            self._position += 1

    def _follow_afresh(self) -> None:
        self.rewind()
        try:
            self._follow()
        except TooCostly:
            self._fail(RequestError(TOO_COSTLY))
        except EngineError as error:
            self._fail(error)

    def _fail(self, error: RequestError | EngineError) -> None:
        self._state, self._position = replace(self._state, failure=error), len(self.seq.tokens)
