"""The tags that chat models put around reasoning and tool calls."""

from collections import abc
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the grammars' sandbox needs the tags, and should start quickly
    from ..text.tokenizer import Tokenizer

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"


def opening_phase(tokenizer: "Tokenizer", prompt: abc.Sequence[int], thinks: bool) -> str:
    """Where output starts: in "reasoning", in the "answer", or "open" to either."""
    end = b"".join(map(tokenizer.token_bytes, prompt[-16:])).rstrip()
    if end.endswith(THINK.encode()):
        return "reasoning"
    return "open" if thinks and not end.endswith(THINK_END.encode()) else "answer"
