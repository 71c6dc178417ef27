"""The outline of a reply: reasoning, then content and calls."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..formats import BODY, CHANNEL, END, ReplyFormat
from .calls import CallReader
from .scanner import Part, Pausing, Scanner


class ReplyParser:
    def __init__(
        self, form: ReplyFormat, phase: str, schemas: Mapping[str, Any] | None = None
    ) -> None:
        """`phase` is where the output starts. Without `schemas`, calls are left in the content."""
        self._format, self._schemas, self._text = form, schemas, Scanner()
        self._parsing = self._channels(phase) if form.has_channels else self._tagged(phase)

    def feed(self, piece: str, finish_reason: str | None = None) -> list[Part]:
        text = self._text
        text.buffer += piece
        text.ended, text.is_cut = finish_reason is not None, finish_reason == "length"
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
            yield from text.skip()
            yield from text.prose("reasoning", thinking.end)
            yield from text.skip()
        reader = CallReader(text, calls, self._schemas or {})
        if self._schemas and not calls.start and (yield from text.opens_with("{")):
            yield from reader.read()
        starts = [calls.start] if self._schemas and calls.start else []
        while (yield from text.prose("content", *starts)):
            yield from reader.read()

    def _channels(self, phase: str) -> Pausing[None]:
        text = self._text
        if phase != "open":  # it goes on with a message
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
                kind = "arguments"
                text.emit("call", recipient[1])
            yield from text.until(partial(text.emit, kind), END)
