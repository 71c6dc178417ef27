"""Where each token begins in a text, in characters."""

from collections import abc

from ..params import SamplingParams
from .stream import TextStream
from .tokenizer import Tokenizer


class Offsets:
    """Tracks the offsets of tokens as they are decoded.

    Tokens that share a character all begin at that character.
    """

    def __init__(
        self, tokenizer: Tokenizer, before: abc.Sequence[int], skip_special: bool, start: int = 0
    ) -> None:
        self._stream = TextStream(
            tokenizer, before, SamplingParams(skip_special_tokens=skip_special)
        )
        self._tokenizer, self._length = tokenizer, start

    def of(self, tokens: abc.Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            text = self._stream.push(token, may_stop=False)
            # Characters left broken by earlier tokens.
            broken = max(len(text) - len(self._tokenizer.token_text(token)), 0)
            offsets.append(self._length + broken)
            self._length += len(text)
        return offsets


def offsets_in(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """The offset of each token in the text as given, whatever a normalizer makes of that text."""
    [encoding] = tokenizer.library.encode_batch([text], add_special_tokens=add_special_tokens)
    offsets, reached = [], 0
    for start, stop in encoding.offsets:
        # A token that was added has no span, and some spans leave out a leading space.
        offsets.append(min(start, reached) if stop else reached)
        reached = max(reached, stop)
    return offsets
