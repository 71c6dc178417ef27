"""One choice's reply, as blocks of reasoning, content and calls that grow with its text."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .formats import ReplyFormat
from .parsing.parser import ReplyParser
from .tools import Functions


@dataclass
class Block:
    kind: str  # "reasoning", "content" or "call"
    id: str  # derived from the request, so that a whole episode repeats
    name: str = ""  # a call's function name
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The block's text. For a call, that is its arguments."""
        return "".join(self.pieces)

    def as_tool_call(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.text}
        return {"id": f"call_{self.id}", "type": "function", "function": function}


class Growth(NamedTuple):
    block: Block
    text: str | None  # None opens the block, which closes the previous one


class Reply:
    def __init__(
        self, form: ReplyFormat, phase: str, functions: Functions | None, identity: bytes
    ) -> None:
        enforced = bool(functions and (functions.required or functions.strict))
        self._parser = ReplyParser(form, phase, functions.schemas if functions else None, enforced)
        self._one_call = functions is not None and not functions.parallel
        self._identity, self._is_surplus = identity, False
        self.blocks: list[Block] = []
        self.calls = 0

    def feed(self, text: str, finish_reason: str | None) -> list[Growth]:
        grown = []
        for kind, piece in self._parser.feed(text, finish_reason):
            if kind == "call":
                self._is_surplus = self._one_call and self.calls > 0
            if kind in ("call", "arguments") and self._is_surplus:
                continue
            if kind == "call":
                self.calls += 1
                grown.append(self._open(kind, piece))
                continue
            if kind != "arguments" and (not self.blocks or self.blocks[-1].kind != kind):
                grown.append(self._open(kind))
            self.blocks[-1].pieces.append(piece)
            grown.append(Growth(self.blocks[-1], piece))
        return grown

    def message(self) -> dict[str, Any]:
        """The reply as an assistant message, ready for a later turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self._text_of("content")}
        if reasoning := self._text_of("reasoning"):
            message["reasoning"] = reasoning
        if self.calls:
            message["tool_calls"] = [x.as_tool_call() for x in self.blocks if x.kind == "call"]
        return message

    def _text_of(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def _open(self, kind: str, name: str = "") -> Growth:
        digest = hashlib.sha256(self._identity + f"{len(self.blocks)} {name}".encode())
        self.blocks.append(Block(kind, digest.hexdigest()[:24], name))
        return Growth(self.blocks[-1], None)
