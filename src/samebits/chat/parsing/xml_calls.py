"""Reads a call in XML: `<function=f><parameter=a>1</parameter></function>`.

Values are written raw, so a tag is judged by what follows it. A closing tag that no other tag of
the frame follows is data, and a tag that is missing is implied by the next one.
"""

from collections.abc import Mapping
from typing import Any

from .scanner import Pausing, Scanner, Sink
from .schemas import parameter_names, types_of
from .values import encode, typed

FUNCTION, PARAMETER = "<function=", "<parameter="
END_FUNCTION, END_PARAMETER = "</function>", "</parameter>"


class XmlReader:
    def __init__(
        self, text: Scanner, start: str, end: str, schemas: Mapping[str, Any], enforced: bool
    ) -> None:
        self._text, self._start, self._end = text, start, end
        self._schemas, self._enforced = schemas, enforced

    def read(self) -> Pausing[bool]:
        """Read from after `<function=` to the frame's end. Returns whether there was a call."""
        text = self._text
        if not (function := (yield from self._name())):
            return False
        text.emit("call", function)
        text.emit("arguments", "{")
        schema, given = self._schemas.get(function), list[str]()
        tags = (PARAMETER, END_FUNCTION, self._end, FUNCTION, self._start)
        while (tag := (yield from text.read(*tags))[1]) == PARAMETER:
            if name := (yield from self._name()):
                text.emit("arguments", f"{', ' if given else ''}{encode(name)}: ")
                given.append(name)
                others = [x for x in parameter_names(schema) if x not in given] if schema else None
                yield from self._value(types_of(schema, name), others)
        if tag or not text.is_cut:
            text.emit("arguments", "}")
        if tag in (FUNCTION, self._start):
            text.put_back(str(tag))
        elif tag == END_FUNCTION and (yield from text.follows(self._end, at_end=True)):
            yield from text.read(self._end)
        return True

    def _name(self) -> Pausing[str]:
        name, marker = yield from self._text.read(">", "<", "\n")
        if marker == "<":
            self._text.put_back(marker)
        return name.strip(" \"'") if marker == ">" else ""

    def _value(self, types: set[str], others: list[str] | None) -> Pausing[None]:
        """Read one parameter's value.

        Strings are raw and other values are JSON, so only the schema tells them apart.
        """
        text = self._text
        yield from text.accept("\n")
        if types == {"string"}:
            text.emit("arguments", '"')
            yield from self._raw(lambda piece: text.emit("arguments", encode(piece)[1:-1]), others)
            text.emit("arguments", '"')
        else:
            pieces: list[str] = []
            yield from self._raw(pieces.append, others)
            text.emit("arguments", encode(typed("".join(pieces), types)))

    def _raw(self, sink: Sink, others: list[str] | None) -> Pausing[None]:
        """Pass on a value's text. `others` are the parameters that may still come, if known."""
        text = self._text
        tags = [END_PARAMETER] + ([] if self._enforced else [PARAMETER, END_FUNCTION, self._end])
        markers = [f"\n{tag}" for tag in tags] + ([] if self._enforced else tags)
        while marker := (yield from text.until(sink, *markers)):
            if (yield from self._ends_value(tag := marker.lstrip("\n"), others)):
                if tag != END_PARAMETER:
                    text.put_back(marker)
                return
            sink(marker)

    def _ends_value(self, tag: str, others: list[str] | None) -> Pausing[bool]:
        follows, next_call = self._text.follows, (self._start, FUNCTION)
        if tag == END_PARAMETER:
            return (yield from follows(PARAMETER, END_FUNCTION, self._end, *next_call, at_end=True))
        if tag == PARAMETER:
            quotes = ("", '"', "'")
            names = [f"{quote}{name}{quote}>" for name in others or () for quote in quotes]
            return others is None or (yield from follows(*names, at_end=True))
        closers = (self._end,) if tag == END_FUNCTION else ()
        return (yield from follows(*closers, *next_call, at_end=True))
