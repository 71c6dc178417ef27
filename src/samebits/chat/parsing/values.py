"""Parses arguments that are not JSON: raw values, and Python's or Gemma's notation."""

import ast
import json
import re
import warnings
from typing import Any

from ..formats import GEMMA_QUOTE
from .schemas import KINDS

WORDS = {"True": "true", "False": "false", "None": "null"}
CLOSERS = {"(": ")", "[": "]", "{": "}"}
QUOTE = re.escape(GEMMA_QUOTE)
OPENING_QUOTE = re.compile(f"{QUOTE}|[\"']")
STRING = re.compile(
    "|".join(
        [f"{QUOTE}.*?{QUOTE}", *(rf"{x}(?:\\.|[^\\])*?{x}" for x in ('"""', "'''", '"', "'"))]
    ),
    re.DOTALL,
)
WORD = re.compile(r"[\w.+-]+")
FUNCTION = re.compile(r"(?:call:)?([^][(){},\s<]+)\s*(?=[({])")
# A bare key runs to the colon, or the equals sign, that a value follows.
BEFORE_A_VALUE = (
    rf"\s*[:=]\s*(?={QUOTE}|[\"'(\[{{]|(?:-?\d[\w.+-]*|(?i:true|false|null|none))\s*[,)}}])"
)
BARE_KEY = re.compile(rf"((?:(?!{QUOTE})[^\n]){{1,256}}?){BEFORE_A_VALUE}")
AFTER_KEY, SPACE, SEPARATORS = re.compile(r"[:=]"), re.compile(r"\s*"), re.compile(r"[\s,]*")


class OpenString(ValueError):
    """Raised when a text ends inside a string.

    A tag that seemed to end the text is then part of the string.
    """


def decode(text: str) -> Any:
    """The JSON value, or the text itself if it is not one."""
    try:
        value = json.loads(text)
        encode(value).encode()
    except (ValueError, RecursionError):
        return text
    return value


def encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def python_literal(text: str) -> Any:
    """The value of a literal in Python's notation, or the text itself if it is not one."""
    reader = _Reader(text.strip())
    try:
        value = reader.value()
        encode(value).encode()
    except (ValueError, SyntaxError, RecursionError):
        return text
    return value if reader.is_done else text


def typed(raw: str, types: set[str]) -> Any:
    value = decode(WORDS.get(raw, raw))
    if "string" in types:
        return value if types & KINDS.get(type(value), set()) else raw
    return python_literal(raw) if types and value is raw else value


def read_calls(text: str) -> list[tuple[str, str]]:
    """Names and JSON arguments, from `[f(a=1), g()]` or `call:f{a:1}`. The list is empty if the
    text is malformed. Raises `OpenString`.
    """
    reader, calls = _Reader(text.strip().removeprefix("[").removesuffix("]")), []
    try:
        while reader.skip(SEPARATORS):
            name = reader.match(FUNCTION)[1]
            calls.append((name, encode(reader.members()).encode().decode()))
    except OpenString:
        raise
    except (ValueError, SyntaxError, RecursionError):
        return []
    return calls


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    @property
    def is_done(self) -> bool:
        return self._at == len(self._text)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self._text, self._at)):
            raise ValueError(f"nothing fits at character {self._at}")
        self._at = match.end()
        return match

    def skip(self, pattern: re.Pattern[str] = SPACE) -> str:
        """Consume a pattern, and return the next character, if there is one."""
        self.match(pattern)
        return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        if (opener := self.skip()) == "{":
            return self.members()
        if opener not in CLOSERS:
            if self._is_at_string():
                return self._string()
            return json.loads(WORDS.get(word := self.match(WORD)[0], word))
        self._at, items = self._at + 1, []
        while self.skip(SEPARATORS) != CLOSERS[opener]:
            items.append(self.value())
        self._at += 1
        return items

    def members(self) -> dict[str, Any]:
        closer, members = CLOSERS[self.skip()], {}
        self._at += 1
        while self.skip(SEPARATORS) != closer:
            if self._is_at_string():
                key = self._string()
                self.skip()
                self.match(AFTER_KEY)
            else:
                key = self.match(BARE_KEY)[1]
            members[key] = self.value()
        self._at += 1
        return members

    def _is_at_string(self) -> bool:
        return bool(OPENING_QUOTE.match(self._text, self._at))

    def _string(self) -> str:
        match = STRING.match(self._text, self._at)
        if not match or (len(match[0]) == 2 and self._text.startswith(match[0][0] * 3, self._at)):
            raise OpenString
        token, self._at = match[0], match.end()
        if token.startswith(GEMMA_QUOTE):
            return token[len(GEMMA_QUOTE) : -len(GEMMA_QUOTE)]
        if (text := decode(token)) is not token:
            return text
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes, which Python keeps
            return ast.literal_eval(token.replace("\n", "\\n"))
