"""Streams a call's arguments, and makes sure that the streamed text ends as valid JSON."""

import re

from .scanner import Sink
from .values import decode, encode, python_literal

INVALID = "invalid_json"  # the key under which a model's malformed text reaches the client
CLOSERS = {"{": "}", "[": "]"}
STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
SCALAR = r"(?:true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?)(?=[\s,\]}])"
# The start of a value, with the punctuation before it: in an array or an object, first or later.
VALUE = rf'\s*(?P<value>["{{\[]|{SCALAR})'
NEXT = {
    (container, is_first): re.compile(("" if is_first else r"\s*,") + key + VALUE, re.ASCII)
    for container, key in (("]", ""), ("}", rf"\s*{STRING}\s*:"))
    for is_first in (True, False)
}
CLOSER = re.compile(r"\s*(,\s*)?([\]}])", re.ASCII)
STRING_PIECE = re.compile(r'[^"\\\x00-\x1f]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}')
UNFINISHED_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?")


class JsonStream:
    """A filter for streamed JSON.

    Valid JSON passes unchanged, and other text is held until it is known to continue the object.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink, self._held = sink, ""
        self._closers: list[str] = []  # the closing brackets of the open containers
        self._has_begun = self._in_string = False
        self._is_first = True  # whether the innermost container is still empty
        self._has_members = False  # whether the outermost object has any members

    def feed(self, text: str) -> None:
        self._held += text
        while self._held and self._advance():
            pass

    def finish(self, is_cut: bool) -> None:
        """Close the open containers, unless a limit has cut the reply.

        Leftover text goes under the key `INVALID`.
        """
        if is_cut:
            self._sink(self._held if self._closers else "")
            return
        if not self._has_begun:
            self._sink(encode(_as_arguments(self._held.strip())))
            return
        was_in_string = self._in_string
        self.feed("" if was_in_string else " ")  # a space ends a pending number
        if not self._closers:
            return
        left = self._held.strip(" \t\r\n,")
        if not self._has_members:  # so the whole text is still here
            self._sink(encode(_as_arguments("{" + left if left else ""))[1:])
            return
        self._sink('"' * was_in_string + "".join(reversed(self._closers[1:])))
        self._sink(f', "{INVALID}": {encode(left)}}}' if left or was_in_string else "}")

    def _advance(self) -> bool:
        held = self._held
        if not self._has_begun:
            if not held.lstrip().startswith("{"):
                return False
            self._held, self._has_begun, self._closers = held.lstrip(), True, ["}"]
            return self._pass(1)
        if not self._closers:
            return False
        if self._in_string:
            return self._advance_in_string()
        if (match := CLOSER.match(held)) and match[2] == self._closers[-1]:
            self._closers.pop()
            self._is_first = False
            return self._pass(match.end(), match[2] if match[1] else None)
        if not (match := NEXT[self._closers[-1], self._is_first].match(held)):
            return False
        self._in_string, self._is_first = match["value"] == '"', match["value"] in CLOSERS
        self._has_members = True
        if self._is_first:
            self._closers.append(CLOSERS[match["value"]])
        return self._pass(match.end())

    def _advance_in_string(self) -> bool:
        held = self._held
        if match := STRING_PIECE.match(held):
            return self._pass(match.end())
        if UNFINISHED_ESCAPE.fullmatch(held):
            return False
        self._in_string = held[0] != '"'
        # A raw line end, or a backslash that escapes nothing, means itself.
        return self._pass(1, encode(held[0])[1:-1] if self._in_string else None)

    def _pass(self, count: int, instead: str | None = None) -> bool:
        self._sink(self._held[:count] if instead is None else instead)
        self._held = self._held[count:]
        return True


def _as_arguments(text: str) -> object:
    """The arguments that a text stands for, when the text is not a JSON object."""
    value = decode(text)
    value = python_literal(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {INVALID: text} if text else {}
