"""Parses the outline of a reply: reasoning, then content and calls."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..formats import BODY, CHANNEL, END, END_BLOCK, INVOKE, THOUGHTS, WORDS, ReplyFormat
from .calls import CallReader
from .json_stream import JsonStream
from .scanner import Part, Pausing, Scanner


class ReplyParser:
    def __init__(
        self,
        form: ReplyFormat,
        phase: str,
        schemas: Mapping[str, Any] | None = None,
        enforced: bool = False,
    ) -> None:
        """`phase` is where the output starts.

        Without `schemas`, calls stay in the content. If a grammar has `enforced` the calls, only
        what that grammar covers counts as a call.
        """
        self._format, self._schemas, self._text = form, schemas, Scanner()
        self._calls = CallReader(self._text, form.calls, schemas or {}, enforced)
        self._enforced = enforced
        outlines = {"harmony": self._channels, "inkling": self._blocks}
        self._parsing = outlines.get(form.calls.syntax, self._tagged)(phase)

    def feed(self, piece: str, finish_reason: str | None = None) -> list[Part]:
        text = self._text
        text.buffer += piece
        text.ended, text.is_cut = finish_reason is not None, finish_reason in ("length", "abort")
        next(self._parsing, None)
        parts, text.parts = text.parts, []
        return parts

    def _tagged(self, phase: str) -> Pausing[None]:
        text, (thinking, calls) = self._text, self._format
        if phase == "open" and (yield from text.opens_with(thinking.start)):
            phase = "reasoning"
            yield from text.accept(thinking.start)
            yield from text.accept(thinking.label)
        if phase == "reasoning":
            yield from self._reasoning()
        if self._schemas and not calls.start and (yield from text.opens_with("{")):
            yield from self._calls.read("")
        # A labelled channel may come again after the answer, or only its end.
        channel = (thinking.start, thinking.end) if thinking.label else ()
        while True:
            space, marker = yield from text.prose("content", *self._calls.openers, *channel)
            if marker is None:
                return
            if marker == thinking.start:
                yield from text.accept(thinking.label)
                yield from self._reasoning()
            elif marker != thinking.end and not (yield from self._calls.read(marker)):
                text.emit("content", space + marker)

    def _reasoning(self) -> Pausing[None]:
        """Read reasoning, up to its end tag or up to the calls that end the reply."""
        text, end = self._text, self._format.thinking.end
        openers = () if self._enforced else self._calls.openers
        yield from text.skip()
        while True:
            space, marker = yield from text.prose("reasoning", end, *openers)
            if marker in (None, end):
                break
            assert marker
            if (yield from self._calls.may_follow(marker)):
                if not (yield from self._ends_the_reply(end)):
                    openers = ()  # an answer follows, so these calls are only reasoning
                elif (yield from self._calls.read(marker)):
                    break
            text.emit("reasoning", space + marker)
        yield from text.skip()

    def _ends_the_reply(self, end: str) -> Pausing[bool]:
        """Whether the reply ends by itself with no answer after this reasoning. If so, any end tag
        is removed. Nothing else is consumed.
        """
        text = self._text
        text.taken = []
        thoughts, _ = yield from text.read(end)
        if (yield from text.follows(at_end=True)) and not text.is_cut:
            text.buffer, text.taken = thoughts, []
            return True
        text.rewind()
        return False

    def _channels(self, phase: str) -> Pausing[None]:
        text = self._text
        if phase != "open":  # the output continues a message
            yield from text.until(partial(text.emit, "content"), END)
        while True:
            header, found = yield from text.read(BODY)
            if not found:
                if "<|" not in header and not text.is_cut:  # the model has ignored its format
                    text.emit("content", header)
                return
            recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
            kind = "reasoning" if f"{CHANNEL}analysis" in header else "content"
            if recipient and self._schemas:
                text.emit("call", recipient[1])
                arguments = JsonStream(partial(text.emit, "arguments"))
                is_closed = yield from text.until(arguments.feed, END)
                arguments.finish(is_cut=not is_closed and text.is_cut)
            else:
                yield from text.until(partial(text.emit, kind), END)

    def _blocks(self, phase: str) -> Pausing[None]:
        text = self._text
        if phase != "open":  # the output continues a block
            yield from text.until(partial(text.emit, "content"), END_BLOCK)
        while True:
            header, tag = yield from text.read(THOUGHTS, WORDS, INVOKE)
            if not tag:
                if "<|" not in header and not text.is_cut:  # the model has ignored its format
                    text.emit("content", header)
                return
            if tag == INVOKE and self._schemas and (yield from self._calls.read("")):
                yield from text.read(END_BLOCK)
            else:
                kind = "reasoning" if tag == THOUGHTS else "content"
                yield from text.until(partial(text.emit, kind), END_BLOCK)
