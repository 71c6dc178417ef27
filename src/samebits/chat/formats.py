"""How each family marks its reasoning and writes its tool calls."""

import re
from collections import abc
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:  # the grammars' sandbox needs the formats, and should start quickly
    from ..text.tokenizer import Tokenizer

GEMMA_QUOTE = '<|"|>'
# Harmony's reply is messages. Each has a header with its channel and any recipient, then a body.
CHANNEL, CONSTRAIN, BODY = "<|channel|>", "<|constrain|>", "<|message|>"
START, END = "<|start|>", "<|end|>"


class Thinking(NamedTuple):
    start: str
    end: str
    label: str = ""  # text that follows the start tag


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    sign: str  # a pattern that identifies the format in a rendered call, or in the template
    syntax: Literal["json", "named json", "xml", "python", "gemma", "harmony"]
    start: str = ""  # if empty, a reply is either all call or all text
    end: str = ""
    # These fields say how calls are written. The parser also accepts variations.
    padding: str = ""  # after the start and before the end
    is_list: bool = False  # whether one start tag serves a bracketed list of calls
    separator: str | None = ""  # between calls; None allows only one call
    arguments_key: str = "arguments"
    inner_tags: tuple[str, ...] = ()
    takes_tools_as_message: bool = False  # as JSON text, under the system message's key "tools"
    # A turn's end and the next one's start, if templates may end a prompt between the two.
    between_turns: tuple[str, str] | None = None


HERMES = CallFormat(
    sign="<tool_call>",
    syntax="json",
    start="<tool_call>",
    end="</tool_call>",
    padding="\n",
    separator="\n",
)
CALL_FORMATS = {  # the first format whose sign matches is taken
    "XML": replace(HERMES, sign=r"<tool_call>\s*<function=", syntax="xml"),
    "Hermes": HERMES,
    "Gemma 4": CallFormat(
        sign=r"<\|tool_call>",
        syntax="gemma",
        start="<|tool_call>",
        end="<tool_call|>",
        inner_tags=(GEMMA_QUOTE,),
        between_turns=("<turn|>\n", "<|turn>model\n"),
    ),
    "Harmony": CallFormat(
        sign=r"<\|channel\|>",
        syntax="harmony",
        separator=None,
        inner_tags=(CHANNEL, CONSTRAIN, BODY, START, END),
    ),
    "LFM2": CallFormat(
        sign=r"<\|tool_(call|list)_start\|>|List of tools: \[",
        syntax="python",
        start="<|tool_call_start|>",
        end="<|tool_call_end|>",
        is_list=True,
        separator=", ",
    ),
    "OLMo 3": CallFormat(
        sign=r"<function_calls>\w+\(",
        syntax="python",
        start="<function_calls>",
        end="</function_calls>",
        separator=None,
    ),
    "Mistral": CallFormat(
        sign=r"\[ARGS\]",
        syntax="named json",
        start="[TOOL_CALLS]",
        inner_tags=("[ARGS]", "[CALL_ID]"),
    ),
    "Mistral, listed": CallFormat(
        sign=r"\[TOOL_CALLS\]", syntax="json", start="[TOOL_CALLS]", is_list=True, separator=", "
    ),
    "Phi-4-mini": CallFormat(
        sign=r"<\|/tool\|>",
        syntax="json",
        start="<|tool_call|>",
        end="<|/tool_call|>",
        is_list=True,
        separator=", ",
        takes_tools_as_message=True,
    ),
    "Llama 3": CallFormat(
        sign=r'\{"name": "\w+", "parameters": ',
        syntax="json",
        separator=None,
        arguments_key="parameters",
    ),
}
THINK = Thinking("<think>", "</think>")
THINKING = (THINK, Thinking("<|channel>", "<channel|>", "thought"), Thinking("[THINK]", "[/THINK]"))


class ReplyFormat(NamedTuple):
    thinking: Thinking = THINK
    calls: CallFormat = HERMES

    @property
    def has_channels(self) -> bool:
        return self.calls.syntax == "harmony"

    def tags(self, with_calls: bool) -> list[str]:
        """The tags that must stay in the text for the parser to see."""
        calls = [self.calls.start, self.calls.end, *self.calls.inner_tags]
        return [*self.thinking[:2], *filter(None, calls if with_calls or self.has_channels else ())]


def call_format_of(*texts: str) -> CallFormat | None:
    found = (form for text in texts for form in CALL_FORMATS.values() if re.search(form.sign, text))
    return next(found, None)


def opening_phase(
    tokenizer: "Tokenizer", prompt: abc.Sequence[int], form: ReplyFormat, thinks: bool
) -> str:
    """Where output starts: in "reasoning", in the "answer", or "open" to either."""
    end, thinking = b"".join(map(tokenizer.token_bytes, prompt[-24:])).rstrip(), form.thinking
    if form.has_channels:
        return "open" if end.endswith(f"{START}assistant".encode()) else "answer"
    if end.endswith((thinking.start + thinking.label).encode()):
        return "reasoning"
    return "open" if thinks and not end.endswith(thinking.end.encode()) else "answer"
