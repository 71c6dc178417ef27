"""Reads text that is still arriving.

A parser is one coroutine that pauses whenever it needs more text, so how the text was cut into
pieces cannot change what it finds.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias, TypeVar

from ...text.stream import overlap

T = TypeVar("T")
Pausing: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]


class Part(NamedTuple):
    kind: str  # "reasoning", "content", "call" (a name) or "arguments" (of the latest call)
    text: str


class Scanner:
    def __init__(self) -> None:
        self.buffer, self.ended = "", False
        self.is_cut = False  # whether a limit ended the reply, so a partial tag counts as markup
        self.parts: list[Part] = []
        self.taken: list[str] = []  # consumed text, since a parser last emptied this list

    def emit(self, kind: str, text: str) -> None:
        if text:
            self.parts.append(Part(kind, text))

    def take(self, count: int) -> str:
        text, self.buffer = self.buffer[:count], self.buffer[count:]
        if text:
            self.taken.append(text)
        return text

    def put_back(self, text: str) -> None:
        """Put the last consumed text back into the buffer."""
        self.rewind(len(self.taken) - bool(text))

    def rewind(self, mark: int = 0) -> None:
        """Put back all that was consumed since `taken` had this length."""
        self.buffer = "".join(self.taken[mark:]) + self.buffer
        del self.taken[mark:]

    def follows(self, *texts: str, at_end: bool = False) -> Pausing[bool]:
        """Whether one of the markers comes next, after any whitespace.

        Nothing is consumed. `at_end` is the result if the reply ends there, or if a limit cut a
        marker.
        """
        while True:
            ahead = self.buffer.lstrip()
            if ahead.startswith(texts):
                return True
            if ahead and not any(text.startswith(ahead) for text in texts):
                return False
            if self.ended:
                return at_end and (self.is_cut or not ahead)
            yield

    def sees(self, text: str) -> Pausing[bool]:
        """Whether `text` comes next."""
        while len(self.buffer) < len(text) and text.startswith(self.buffer) and not self.ended:
            yield
        return self.buffer.startswith(text)

    def accept(self, text: str) -> Pausing[bool]:
        if is_next := (yield from self.sees(text)):
            self.take(len(text))
        return is_next

    def opens_with(self, text: str) -> Pausing[bool]:
        """Whether `text` comes after any whitespace. The whitespace is dropped only if it does."""
        while text.startswith(self.buffer.lstrip()) and not self.ended:
            yield
        if is_next := self.buffer.lstrip().startswith(text):
            yield from self.skip()
        return is_next

    def skip(self, characters: str | None = None) -> Pausing[None]:
        """Consume leading characters of this set, by default whitespace."""
        while True:
            self.take(len(self.buffer) - len(self.buffer.lstrip(characters)))
            if self.buffer or self.ended:
                return
            yield

    def until(self, sink: Sink, *markers: str) -> Pausing[str | None]:
        """Pass text to `sink` up to the first marker, which is consumed and returned."""
        while True:
            if found := [(at, x) for x in markers if (at := self.buffer.find(x)) >= 0]:
                at, marker = min(found)
                sink(self.take(at))
                return self.take(len(marker))
            held = max((overlap(self.buffer, x) for x in markers), default=0)
            sink(self.take(len(self.buffer) - (held if self.is_cut or not self.ended else 0)))
            if self.ended:
                self.take(held)
                return None
            yield

    def read(self, *markers: str) -> Pausing[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self.until(pieces.append, *markers)
        return "".join(pieces), marker

    def prose(self, kind: str, *markers: str) -> Pausing[tuple[str, str | None]]:
        """Emit text up to a marker. Returns the whitespace just before it, and the marker."""
        held = ""

        def emit(text: str) -> None:
            nonlocal held
            text = held + text
            kept = len(text.rstrip()) if markers else len(text)
            self.emit(kind, text[:kept])
            held = text[kept:]

        if not (marker := (yield from self.until(emit, *markers))):
            self.emit(kind, held)
        return held, marker
