"""Splits a chat reply into reasoning, content and tool calls as it streams.

The parser is one coroutine that pauses whenever it needs more text, so how the text was cut into
pieces cannot change what it finds.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ..text.stream import overlap
from .formats import CALL, CALL_END, THINK, THINK_END

T = TypeVar("T")
Pausing: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

JSON_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([^"\\<]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
XML_HEAD = re.compile(r"\s*<function=([^<>\n]+)>")


class Part(NamedTuple):
    kind: str  # "reasoning", "content", "call" (its name) or "arguments" (of the latest call)
    text: str


class ReplyParser:
    def __init__(self, phase: str, schemas: Mapping[str, Any] | None = None) -> None:
        """`phase` is where the output starts. Without `schemas`, calls are left in the content."""
        self._schemas = schemas
        self._buffer, self._ended = "", False
        self._parts: list[Part] = []
        self._parsing = self._parse(phase)

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._buffer, self._ended = self._buffer + text, last
        next(self._parsing, None)
        parts, self._parts = self._parts, []
        return parts

    def _parse(self, phase: str) -> Pausing[None]:
        if phase == "open":
            while THINK.startswith(self._buffer.lstrip()) and not self._ended:
                yield
            if self._buffer.lstrip().startswith(THINK):
                phase, self._buffer = "reasoning", self._buffer.lstrip().removeprefix(THINK)
        if phase == "reasoning":
            yield from self._skip_space()
            yield from self._prose("reasoning", THINK_END)
            yield from self._skip_space()
        while (yield from self._prose("content", *([CALL] if self._schemas else []))):
            if (yield from self._call()):
                yield from self._skip_space()

    def _call(self) -> Pausing[bool]:
        while not (head := JSON_HEAD.match(self._buffer) or XML_HEAD.match(self._buffer)):
            if self._ended or CALL_END in self._buffer:
                return self._unusual_call()
            yield
        self._emit("call", head[1])
        self._buffer = self._buffer[head.end() :]
        yield from self._json_arguments() if head.re is JSON_HEAD else self._xml_arguments(head[1])
        yield from self._until(_discard, CALL_END)
        return True

    def _unusual_call(self) -> bool:
        """Keys in another order, no arguments, or no call at all, which is then content."""
        body, end, self._buffer = self._buffer.partition(CALL_END)
        call = _decode(body)
        if isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"]:
            arguments = call.get("arguments") or call.get("parameters") or {}
            arguments = _decode(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                self._emit("call", call["name"])
                self._emit("arguments", _encode(arguments))
                return True
        self._emit("content", CALL + body + end)
        return False

    def _json_arguments(self) -> Pausing[None]:
        depth, quoted, escaped = 0, False, False
        while True:
            for i, char in enumerate(self._buffer):
                if escaped:
                    escaped = False
                elif quoted:
                    escaped, quoted = char == "\\", char != '"'
                elif char == '"':
                    quoted = True
                elif char == "{":
                    depth += 1
                elif char == "}":
                    depth -= 1
                    if depth == 0:
                        self._emit("arguments", self._take(i + 1))
                        return
                elif char == "<":  # the closing tag has come too soon
                    self._emit("arguments", self._take(i))
                    return
            self._emit("arguments", self._take(len(self._buffer)))
            if self._ended:
                return
            yield

    def _xml_arguments(self, function: str) -> Pausing[None]:
        """Strings are written raw and other values as JSON, so only the schema tells them apart."""
        self._emit("arguments", "{")
        ends, separator = ("\n</parameter>", "</parameter>"), ""
        while (
            tag := (yield from self._until(_discard, "<parameter=", "</function>", CALL_END))
        ) == "<parameter=":
            key: list[str] = []
            yield from self._until(key.append, ">")
            name = "".join(key)
            self._emit("arguments", f"{separator}{_encode(name)}: ")
            separator = ", "
            while not self._buffer and not self._ended:
                yield
            self._buffer = self._buffer.removeprefix("\n")
            types = _types_of((self._schemas or {}).get(function), name)
            if types == {"string"}:
                self._emit("arguments", '"')
                yield from self._until(lambda x: self._emit("arguments", _encode(x)[1:-1]), *ends)
                self._emit("arguments", '"')
            else:
                raw: list[str] = []
                yield from self._until(raw.append, *ends)
                self._emit("arguments", _encode(_typed("".join(raw), types)))
        if tag:
            self._emit("arguments", "}")
            self._buffer = (CALL_END if tag == CALL_END else "") + self._buffer

    def _prose(self, kind: str, *markers: str) -> Pausing[str | None]:
        """Emit text up to a marker, less the whitespace just before that marker."""
        held = ""

        def emit(text: str) -> None:
            nonlocal held
            text = held + text
            kept = len(text.rstrip()) if markers else len(text)
            self._emit(kind, text[:kept])
            held = text[kept:]

        if not (marker := (yield from self._until(emit, *markers))):
            self._emit(kind, held)
        return marker

    def _until(self, sink: Sink, *markers: str) -> Pausing[str | None]:
        """Pass text to `sink` up to the first marker, which is consumed and returned."""
        while True:
            if found := [(at, x) for x in markers if (at := self._buffer.find(x)) >= 0]:
                at, marker = min(found)
                sink(self._take(at))
                return self._take(len(marker))
            held = 0 if self._ended else max((overlap(self._buffer, x) for x in markers), default=0)
            sink(self._take(len(self._buffer) - held))
            if self._ended:
                return None
            yield

    def _skip_space(self) -> Pausing[None]:
        while not (text := self._buffer.lstrip()) and not self._ended:
            yield
        self._buffer = text

    def _take(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def _emit(self, kind: str, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))


def _discard(text: str) -> None:
    pass


def _types_of(schema: Any, parameter: str) -> set[str]:
    def types(node: Any) -> set[str]:
        if isinstance(node, list):
            return set().union(*map(types, node))
        if isinstance(node, dict):
            enum = node.get("enum")
            words = isinstance(enum, list) and any(isinstance(x, str) for x in enum)
            return types(
                [node.get("type"), node.get("anyOf"), node.get("oneOf"), words and "string"]
            )
        return {node} if isinstance(node, str) else set()

    properties = schema.get("properties") if isinstance(schema, dict) else None
    return types(properties.get(parameter)) if isinstance(properties, dict) else set()


def _typed(raw: str, types: set[str]) -> Any:
    value = _decode(raw)
    kinds: dict[type, set[str]] = {
        type(None): {"null"},
        bool: {"boolean"},
        int: {"integer", "number"},
        float: {"number"},
        list: {"array"},
        dict: {"object"},
    }
    return raw if "string" in types and not types & kinds.get(type(value), set()) else value


def _decode(text: str) -> Any:
    """The JSON value, or the text itself if it is not one."""
    try:
        value = json.loads(text)
        _encode(value).encode()
    except (ValueError, RecursionError):
        return text
    return value


def _encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
