"""Puts a tokenizer's special tokens around one text or two, which may first be cut to fit."""

from typing import NamedTuple

from .tokenizer import Tokenizer


class _Piece(NamedTuple):
    text: int | None  # the text's index; None for a special token
    token: int
    type: int


class Frame:
    """A tokenizer's special tokens around one or two texts.

    The library's own truncation would pair every overflow piece with every other.
    """

    def __init__(self, tokenizer: Tokenizer, texts: int, add_special_tokens: bool) -> None:
        sample = tokenizer.library.encode(*["a"] * texts, add_special_tokens=add_special_tokens)
        self._pieces: list[_Piece] = []
        for fields in zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True):
            piece = _Piece(*fields)
            if piece.text is None or piece.text not in [x.text for x in self._pieces]:
                self._pieces.append(piece)
        self.specials = sum(piece.text is None for piece in self._pieces)

    def around(self, texts: list[list[int]]) -> tuple[list[int], list[int]]:
        """The framed tokens, and their token types."""
        tokens: list[int] = []
        types: list[int] = []
        for piece in self._pieces:
            piece_tokens = [piece.token] if piece.text is None else texts[piece.text]
            tokens += piece_tokens
            types += [piece.type] * len(piece_tokens)
        return tokens, types


def truncate(texts: list[list[int]], room: int, side: str) -> list[list[int]]:
    """Cut texts to `room` tokens in all.

    The longer text is cut first, and keeps the odd token if both are cut.
    """
    lengths = [min(len(tokens), room) for tokens in texts]
    if sum(lengths) > room:
        shorter = 1 if len(texts[1]) < len(texts[0]) else 0
        lengths[shorter] = min(lengths[shorter], room // 2)
        lengths[1 - shorter] = room - lengths[shorter]
    pairs = zip(texts, lengths, strict=True)
    return [x[len(x) - length :] if side == "left" else x[:length] for x, length in pairs]
