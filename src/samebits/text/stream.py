"""Turns tokens into text as they come, releasing only what can no longer change."""

import codecs
from collections import abc

from ..params import SamplingParams
from .tokenizer import Tokenizer

MayCut = abc.Callable[[int], bool]  # whether the output may end without its last n bytes


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: abc.Sequence[int],
        params: SamplingParams,
        kept: frozenset[int] = frozenset(),
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special - kept if params.skip_special_tokens else set()
        self._stops, self._keep_stop = list(params.stop or ()), params.include_stop_str_in_output
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._overlaps = "", [0] * len(self._stops)
        self.stopped_by: str | None = None
        # The prompt may end inside a character, which the output then completes.
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))
        self._inherited = bool(self._utf8.getstate()[0])
        self._opening = all(
            token in tokenizer.special and params.skip_special_tokens for token in prompt
        )

    def skips(self, token: int) -> bool:
        return token in self._skipped

    def push(self, token: int, may_stop: bool, may_cut: MayCut | None = None) -> str:
        """The text that this token releases. `may_cut` can overrule a stop string."""
        if token in self._skipped:
            return ""
        data, self._opening = self._tokenizer.token_bytes(token, self._opening), False
        seen, text = len(self._held), self._held + self._decode(data)
        if may_stop and (match := self._find_stop(text, seen)):
            end, start, stop = match
            cut = end if self._keep_stop else start
            if not may_cut or may_cut(len(text[cut:].encode()) + len(self._utf8.getstate()[0])):
                self._held, self.stopped_by = "", stop
                return text[:cut]
        # An overlap grows by no more than the new text, which bounds the search for it.
        self._overlaps = [
            overlap(text[seen - before :], stop)
            for stop, before in zip(self._stops, self._overlaps, strict=True)
        ]
        safe = len(text) - max(self._overlaps, default=0)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return "" if self.stopped_by else self._held + self._decode(b"", final=True)

    def _decode(self, data: bytes, final: bool = False) -> str:
        text = self._utf8.decode(data, final)
        if text and self._inherited:  # a character that stays broken belongs to the prompt
            text, self._inherited = text.removeprefix("\ufffd"), False
        return text

    def _find_stop(self, text: str, seen: int) -> tuple[int, int, str] | None:
        """The stop string that is completed first by the text after `seen`."""
        starts = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops)
        return min(((at + len(stop), at, stop) for at, stop in starts if at >= 0), default=None)


def overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that begins `marker` without completing it."""
    start = max(len(text) - len(marker) + 1, 0)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return len(text) - start
        start += 1
    return 0
