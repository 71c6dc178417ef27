"""Reads calls whose name stands between tags, as GLM, MiniMax, DeepSeek and Kimi write them.

As in XML, a value is written raw. So its closing tag is data unless a tag of the frame follows.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..formats import CallFormat, Pairs
from .scanner import Pausing, Scanner, Sink
from .schemas import types_of
from .values import encode, typed

NUMBERED = re.compile(r"^functions\.|:\d+$")
NAME = re.compile(r"[^\s<>{}\[\]\"']+")
IS_STRING = re.compile(r"""\s+string=["']?(true|false)["']?\s*$""")


def loose(tag: str) -> str:
    """A tag without the quotes and line ends at its edges, which models vary."""
    return tag.strip('"\n')


class FramedReader:
    def __init__(
        self,
        text: Scanner,
        form: CallFormat,
        schemas: Mapping[str, Any],
        read_json: Callable[[], Pausing[None]],
    ) -> None:
        assert form.frame
        self._text, self._frame, self._schemas = text, form.frame, schemas
        self._read_json, self._start, self._end = read_json, form.start, form.end
        self._opening, self._closing = loose(form.frame.before_name), loose(form.frame.after_call)
        # The tags that end a call's arguments, whichever the model writes.
        self._endings = [x for x in (self._closing, self._opening, form.end, form.start) if x]

    def read(self) -> Pausing[bool]:
        """Read from after the start tag to the end tag. Returns whether there was a call."""
        text, found = self._text, False
        while (yield from self._call()):
            found = True
            if not self._opening:
                break
        if found and (yield from text.follows(self._end, at_end=True)):
            yield from text.read(self._end)
        return found

    def _call(self) -> Pausing[bool]:
        text, mark = self._text, len(self._text.taken)
        if not (name := (yield from self._name())):
            if not (text.is_cut and not text.buffer):
                text.rewind(mark)
            return False
        text.emit("call", name)
        yield from text.skip()
        if self._frame.pairs:
            yield from self._pairs(self._frame.pairs, self._schemas.get(name))
        else:
            yield from self._read_json()
        if self._closing and (yield from text.follows(self._closing, at_end=True)):
            yield from text.read(self._closing)
        return True

    def _name(self) -> Pausing[str]:
        text = self._text
        if self._opening:
            if not (yield from text.follows(self._opening, at_end=True)):
                return ""
            yield from text.read(self._opening)
            name, tag = yield from text.read(after := loose(self._frame.after_name), self._end)
            is_whole = tag == after
        else:
            name, tag = yield from text.read("<", "\n")
            text.put_back(tag or "")
            is_whole = bool(tag) or not text.is_cut
        name = name.strip().strip("\"'")
        name = NUMBERED.sub("", name) if self._frame.is_numbered else name
        return name if is_whole and NAME.fullmatch(name) else ""

    def _pairs(self, pairs: Pairs, schema: Any) -> Pausing[None]:
        text, before_key, separator = self._text, loose(pairs.before_key), ""
        after_key, _, before_value = pairs.before_value.rpartition("<")
        before_value = f"<{before_value}" if after_key else ">"
        text.emit("arguments", "{")
        while (tag := (yield from text.read(before_key, *self._endings))[1]) == before_key:
            head, tag = yield from text.read(before_value)
            if not tag:
                break
            head = head.strip().removesuffix(after_key.strip())
            key, stated = IS_STRING.sub("", head).strip().strip("\"'"), IS_STRING.search(head)
            types = types_of(schema, key)
            if stated:
                types = {"string"} if stated[1] == "true" else set()
            text.emit("arguments", f"{separator}{encode(key)}: ")
            yield from self._value(pairs, types)
            separator = ", "
        text.put_back(tag or "")
        if tag or not text.is_cut:
            text.emit("arguments", "}")

    def _value(self, pairs: Pairs, types: set[str]) -> Pausing[None]:
        text, pieces = self._text, list[str]()
        if types == {"string"}:
            text.emit("arguments", '"')
            yield from self._raw(lambda piece: text.emit("arguments", encode(piece)[1:-1]), pairs)
            text.emit("arguments", '"')
        else:
            yield from self._raw(pieces.append, pairs)
            text.emit("arguments", encode(typed("".join(pieces), types)))

    def _raw(self, sink: Sink, pairs: Pairs) -> Pausing[None]:
        text = self._text
        while tag := (yield from text.until(sink, loose(pairs.after_value))):
            if (yield from text.follows(loose(pairs.before_key), *self._endings, at_end=True)):
                return
            sink(tag)
