"""Reads what follows the start of a call. Each reader says whether it found any."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..formats import CallFormat
from .scanner import Pausing, Scanner, Sink
from .values import decode, encode, read_calls, typed, types_of

JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\<]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
NAME = re.compile(r"[^<>\n]+")


class CallReader:
    def __init__(self, scanner: Scanner, form: CallFormat, schemas: Mapping[str, Any]) -> None:
        self._text, self._format, self._schemas = scanner, form, schemas

    def read(self) -> Pausing[None]:
        """What turns out to be no call is content, unless a limit has cut it short."""
        text, form = self._text, self._format
        text.taken = [form.start]
        yield from text.skip()
        if form.syntax in ("python", "gemma"):
            found = yield from self._whole()
        elif form.end and (yield from text.accept("<function=")):  # models mix XML and JSON
            found = yield from self._xml()
        elif form.syntax == "named json" and not (yield from text.sees("[")):
            found = yield from self._named_json()
        else:
            found = yield from self._json_objects()
        if found:
            yield from text.skip()
            return
        # Only what follows shows whether it was cut, and that must not depend on when it is asked.
        if form.end and text.taken[-1] != form.end:
            yield from text.read(form.end)
        while not form.end and not text.buffer and not text.ended:
            yield
        is_unfinished = text.taken[-1] != form.end if form.end else not text.buffer
        if not (text.is_cut and is_unfinished):
            text.emit("content", "".join(text.taken))

    def _whole(self) -> Pausing[bool]:
        body, _ = yield from self._text.read(self._format.end)
        for name, arguments in (calls := read_calls(body)):
            self._emit_call(name, arguments)
        return bool(calls)

    def _named_json(self) -> Pausing[bool]:
        head, tag = yield from self._text.read("[ARGS]")
        if not tag or not (name := head.partition("[CALL_ID]")[0].strip()):
            return False
        self._text.emit("call", name)
        yield from self._text.skip()
        if (yield from self._text.sees("{")):
            yield from self._object(partial(self._text.emit, "arguments"))
        return True

    def _json_objects(self) -> Pausing[bool]:
        text, found = self._text, False
        is_list = yield from text.accept("[")
        yield from text.skip()
        while (yield from text.sees("{")) and (yield from self._json_call()):
            found = True
            yield from text.skip(" \t\r\n,;")
        if found and self._format.end:
            yield from text.read(self._format.end)
        elif found and is_list:
            yield from text.accept("]")
        return found

    def _json_call(self) -> Pausing[bool]:
        """In the usual order of keys, its arguments stream."""
        pieces: list[str] = []
        is_first, is_streamed = True, False

        def at_inner_object() -> Pausing[None]:
            nonlocal is_first, is_streamed
            match = JSON_HEAD.fullmatch("".join(pieces)) if is_first else None
            is_first = False
            if match and self._may_be_called(match[1]):
                is_streamed = True
                self._text.emit("call", match[1])
                yield from self._object(partial(self._text.emit, "arguments"))
            else:
                yield from self._object(pieces.append)

        yield from self._object(pieces.append, at_inner_object)
        return is_streamed or self._unusual_call(decode("".join(pieces)))

    def _unusual_call(self, call: Any) -> bool:
        """Keys in another order, or no arguments."""
        if not isinstance(call, dict) or not self._may_be_called(call.get("name")):
            return False
        arguments = call.get("arguments") or call.get("parameters") or {}
        arguments = decode(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            self._emit_call(call["name"], encode(arguments))
        return isinstance(arguments, dict)

    def _may_be_called(self, name: Any) -> bool:
        """Without a tag, only its name tells a call from an answer in JSON."""
        return bool(
            name and isinstance(name, str) and (self._format.start or name in self._schemas)
        )

    def _object(
        self, sink: Sink, inner: Callable[[], Pausing[None]] | None = None
    ) -> Pausing[None]:
        """Pass on the JSON object that comes next. `inner` takes those directly within it."""
        text, depth, is_quoted = self._text, 0, False
        while True:
            markers = ('"', "\\") if is_quoted else ('"', "{", "}", "<")
            if not (marker := (yield from text.until(sink, *markers))):
                return
            if marker == "<" or (marker == "{" and depth and inner):
                text.put_back(marker)
                if not inner or marker == "<":  # the closing tag has come too soon
                    return
                yield from inner()
                continue
            sink(marker)
            if marker == "\\":
                while not text.buffer and not text.ended:
                    yield
                sink(text.take(1))
            elif marker == '"':
                is_quoted = not is_quoted
            elif not (depth := depth + (1 if marker == "{" else -1)):
                return

    def _xml(self) -> Pausing[bool]:
        text, separator = self._text, ""
        function, closed = yield from text.read(">")
        if not closed or not NAME.fullmatch(function):
            return False
        self._emit_call(function, "{")
        tags = ("<parameter=", "</function>", self._format.end)
        while (tag := (yield from text.read(*tags))[1]) == "<parameter=":
            name, _ = yield from text.read(">")
            text.emit("arguments", f"{separator}{encode(name)}: ")
            yield from self._xml_value(types_of(self._schemas.get(function), name))
            separator = ", "
        if tag:
            text.emit("arguments", "}")
        if tag == "</function>":
            yield from text.read(self._format.end)
        return True

    def _xml_value(self, types: set[str]) -> Pausing[None]:
        """Strings are written raw and other values as JSON, so only the schema tells them apart."""
        text, ends = self._text, ("\n</parameter>", "</parameter>")
        yield from text.accept("\n")
        if types == {"string"}:
            text.emit("arguments", '"')
            yield from text.until(lambda piece: text.emit("arguments", encode(piece)[1:-1]), *ends)
            text.emit("arguments", '"')
        else:
            raw, _ = yield from text.read(*ends)
            text.emit("arguments", encode(typed(raw, types)))

    def _emit_call(self, name: str, arguments: str) -> None:
        self._text.emit("call", name)
        self._text.emit("arguments", arguments)
