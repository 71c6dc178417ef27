"""Reads the tool calls that follow a start tag. Each reader returns whether it found any."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..formats import CallFormat
from .framed_calls import FramedReader, loose
from .json_stream import JsonStream
from .scanner import Pausing, Scanner, Sink
from .values import OpenString, decode, encode, read_calls
from .xml_calls import FUNCTION, XmlReader

JSON_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\<]+)"\s*,\s*"(?:arguments|parameters|args)"\s*:\s*'
)


class CallReader:
    def __init__(
        self, scanner: Scanner, form: CallFormat, schemas: Mapping[str, Any], enforced: bool
    ) -> None:
        self._text, self._format, self._schemas = scanner, form, schemas
        self._xml = XmlReader(scanner, form.start, form.end, schemas, enforced)
        # The tags that may open a call. In XML, models often leave the outer one out.
        self.openers = [form.start] if schemas and form.start else []
        if schemas and form.syntax == "xml" and not enforced:
            self.openers.append(FUNCTION)

    def may_follow(self, opener: str) -> Pausing[bool]:
        """Whether what comes after an opener begins like a call. Nothing is consumed."""
        names = list(self._schemas)
        if opener == FUNCTION:
            starts = [f"{quote}{name}{quote}>" for name in names for quote in ("", '"', "'")]
        else:
            starts = ["{", "[", FUNCTION, "call:", *names]
            starts += [loose(x.before_name) for x in [self._format.frame] if x and x.before_name]
        return (yield from self._text.follows(*starts, at_end=True))

    def read(self, opener: str) -> Pausing[bool]:
        """Read the calls after an opener. If there are none, nothing is consumed, and the opener is
        text. What a limit has cut short counts as a call, so that no markup is left as content.
        """
        text, form = self._text, self._format
        text.taken = []
        if opener == FUNCTION:
            found = (yield from self.may_follow(opener)) and (yield from self._xml.read())
        elif form.syntax in ("python", "gemma"):
            found = yield from self._whole()
        elif form.frame and not (yield from text.follows("{")):  # models mix frames and JSON
            found = yield from FramedReader(text, form, self._schemas, self._arguments).read()
        else:
            yield from text.skip()
            if form.end and (yield from text.accept(FUNCTION)):  # models mix XML and JSON
                found = yield from self._xml.read()
            elif form.syntax == "named json" and not (yield from text.sees("[")):
                found = yield from self._named_json()
            else:
                found = yield from self._json_objects()
        if found:
            yield from text.skip()
            return True
        # Only the following text shows whether the call was cut, and the answer must not depend on
        # streaming.
        is_closed = bool(form.end) and text.taken[-1:] == [form.end]
        if not is_closed and (yield from self._is_cut_here()):
            text.take(len(text.buffer))
            return True
        text.rewind()
        return False

    def _is_cut_here(self) -> Pausing[bool]:
        """Whether a limit has ended the reply here, or within the tag that would come next."""
        text = self._text
        while FUNCTION.startswith(text.buffer) and not text.ended:
            yield
        return text.is_cut and FUNCTION.startswith(text.buffer)

    def _whole(self) -> Pausing[bool]:
        """Read calls in a syntax that is parsed whole, not streamed.

        A tag within a string is data.
        """
        text, form, body = self._text, self._format, ""
        while True:
            piece, tag = yield from text.read(form.end, form.start)
            try:
                calls = read_calls(body := body + piece)
                break
            except OpenString:
                if not tag:
                    return False
                body += tag
        if tag == form.start:
            text.put_back(tag)
        for name, arguments in calls:
            self._emit_call(name, arguments)
        return bool(calls)

    def _named_json(self) -> Pausing[bool]:
        text = self._text
        head, tag = yield from text.read("[ARGS]", self._format.start)
        if tag != "[ARGS]" or not (name := head.partition("[CALL_ID]")[0].strip(" \n\"'")):
            text.put_back(tag or "")
            return False
        text.emit("call", name)
        yield from text.skip()
        yield from self._arguments()
        return True

    def _arguments(self) -> Pausing[None]:
        """Pass on the object that comes next, as whole JSON."""
        text, is_closed = self._text, False
        arguments = JsonStream(partial(text.emit, "arguments"))
        if (yield from text.sees("{")):
            is_closed = yield from self._object(arguments.feed)
        arguments.finish(is_cut=not is_closed and (yield from self._is_cut_here()))

    def _json_objects(self) -> Pausing[bool]:
        text, found = self._text, False
        is_list = yield from text.accept("[")
        yield from text.skip()
        while (yield from text.sees("{")) and (yield from self._json_call()):
            found = True
            yield from text.skip(" \t\r\n,;")
        if found and self._format.end:  # a missing end is implied by the next start
            _, tag = yield from text.read(self._format.end, self._format.start)
            text.put_back(tag if tag == self._format.start else "")
        elif found and is_list:
            yield from text.accept("]")
        return found

    def _json_call(self) -> Pausing[bool]:
        """Read one JSON call. If the name comes first, the arguments are streamed."""
        pieces: list[str] = []
        is_first, is_streamed = True, False

        def at_inner_object() -> Pausing[None]:
            nonlocal is_first, is_streamed
            match = JSON_HEAD.fullmatch("".join(pieces)) if is_first else None
            is_first = False
            if match and self._may_be_called(match[1]):
                is_streamed = True
                self._text.emit("call", match[1])
                yield from self._arguments()
            else:
                yield from self._object(pieces.append)

        yield from self._object(pieces.append, at_inner_object)
        return is_streamed or self._unusual_call(decode("".join(pieces)))

    def _unusual_call(self, call: Any) -> bool:
        """Emit a complete call whose keys are in another order, or that has no arguments."""
        if not isinstance(call, dict) or not self._may_be_called(call.get("name")):
            return False
        arguments = call.get("arguments") or call.get("parameters") or call.get("args") or {}
        arguments = decode(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            self._emit_call(call["name"], encode(arguments))
        return isinstance(arguments, dict)

    def _may_be_called(self, name: Any) -> bool:
        """Whether this name can be a call's.

        Without a start tag, only a known name tells a call from a JSON answer.
        """
        is_tagged = self._format.start or self._format.channel_thinking
        return bool(name and isinstance(name, str) and (is_tagged or name in self._schemas))

    def _object(
        self, sink: Sink, inner: Callable[[], Pausing[None]] | None = None
    ) -> Pausing[bool]:
        """Pass on the JSON object that comes next, and return whether it was closed.
        `inner` takes the objects directly within it.
        """
        text, depth, is_quoted = self._text, 0, False
        while True:
            markers = ('"', "\\") if is_quoted else ('"', "{", "}", "<")
            if not (marker := (yield from text.until(sink, *markers))):
                return False
            if marker == "<" or (marker == "{" and depth and inner):
                text.put_back(marker)
                if not inner or marker == "<":  # the closing tag has come too soon
                    return False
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
                return True

    def _emit_call(self, name: str, arguments: str) -> None:
        self._text.emit("call", name)
        self._text.emit("arguments", arguments)
