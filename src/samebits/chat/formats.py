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
# Inkling's reply is blocks. A tag gives each block's kind.
MODEL_BLOCK, END_BLOCK = "<|message_model|>", "<|end_message|>"
THOUGHTS, WORDS, INVOKE = "<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"
DSML = "｜DSML｜"


class Thinking(NamedTuple):
    start: str
    end: str
    label: str = ""  # text that follows the start tag


class Pairs(NamedTuple):
    """The text around each argument. A string is written raw, and any other value as JSON."""

    before_key: str
    before_value: str  # any braces stand for "true" before a string, and otherwise for "false"
    after_value: str


class Frame(NamedTuple):
    """The text around each call. With text before the name, one start tag serves all calls."""

    before_name: str
    after_name: str
    after_call: str
    pairs: Pairs | None = None  # without these, the arguments are one JSON object
    is_numbered: bool = False  # whether a name is written as functions.NAME:NUMBER


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    sign: str  # a pattern that identifies the format in a rendered call, or in the template
    syntax: Literal["json", "named json", "xml", "python", "gemma", "framed", "harmony", "inkling"]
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
    frame: Frame | None = None
    needs_description: bool = False  # whether the model knows the form, but no template lists tools
    # For a reply of channels: its reasoning's tags, and the prompt endings that await a channel.
    channel_thinking: Thinking | None = None
    before_channels: tuple[str, ...] = ()


def _glm(sign: str, line_end: str) -> CallFormat:
    pairs = Pairs("<arg_key>", f"</arg_key>{line_end}<arg_value>", f"</arg_value>{line_end}")
    return CallFormat(
        sign=sign,
        syntax="framed",
        start="<tool_call>",
        end="</tool_call>",
        separator=line_end,
        frame=Frame("", line_end, "", pairs),
        inner_tags=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    )


def _invoking(section: str, prefix: str = "", attribute: str = "") -> CallFormat:
    """MiniMax's form, or with a prefix on each tag DeepSeek's."""
    pairs = Pairs(f'<{prefix}parameter name="', f'"{attribute}>', f"</{prefix}parameter>\n")
    return CallFormat(
        sign=f"(?s){prefix}.*{section}>",  # a template may keep the prefix in a variable
        syntax="framed",
        start=f"<{prefix}{section}>",
        end=f"</{prefix}{section}>",
        padding="\n",
        separator="\n",
        frame=Frame(f'<{prefix}invoke name="', '">\n', f"</{prefix}invoke>", pairs),
        inner_tags=(prefix,),
    )


HERMES = CallFormat(
    sign="<tool_call>",
    syntax="json",
    start="<tool_call>",
    end="</tool_call>",
    padding="\n",
    separator="\n",
)
BEGIN_CALL, SEPARATOR, END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
DEEPSEEK = CallFormat(
    sign=rf"(?s)\A(?!.*```json).*{SEPARATOR}",
    syntax="framed",
    start="<｜tool▁calls▁begin｜>",
    end="<｜tool▁calls▁end｜>",
    frame=Frame(BEGIN_CALL, SEPARATOR, END_CALL),
    inner_tags=(BEGIN_CALL, SEPARATOR, END_CALL),
    needs_description=True,
)
KIMI_TAGS = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
CALL_FORMATS = {  # the first format whose sign matches is taken
    "XML": replace(HERMES, sign=r"<tool_call>\s*<function=", syntax="xml"),
    "GLM 4.5": _glm(r"</arg_key>\n<arg_value>", "\n"),
    "GLM 4.7": _glm("<arg_key>", ""),
    "MiniMax": _invoking("minimax:tool_call"),
    "DeepSeek 3.2": _invoking("function_calls", DSML, ' string="{}"'),
    "DeepSeek 4": _invoking("tool_calls", DSML, ' string="{}"'),
    "DeepSeek 3.1": DEEPSEEK,
    # R1's distillations have these tags too, but they are other models, which never learnt them.
    "DeepSeek 3": replace(
        DEEPSEEK,
        sign=rf"(?s)\A(?!.*</think>).*{SEPARATOR}",
        separator="\n",
        frame=Frame(f"{BEGIN_CALL}function{SEPARATOR}", "\n```json\n", f"\n```{END_CALL}"),
    ),
    "Kimi K2": CallFormat(
        sign=r"<\|tool_calls_section_begin\|>",
        syntax="framed",
        start="<|tool_calls_section_begin|>",
        end="<|tool_calls_section_end|>",
        frame=Frame(*KIMI_TAGS, is_numbered=True),
        inner_tags=KIMI_TAGS,
    ),
    "Inkling": CallFormat(
        sign=re.escape(INVOKE),
        syntax="inkling",
        arguments_key="args",
        inner_tags=(MODEL_BLOCK, END_BLOCK, THOUGHTS, WORDS, INVOKE),
        channel_thinking=Thinking(THOUGHTS, END_BLOCK),
        before_channels=(MODEL_BLOCK, END_BLOCK),
    ),
    "Nemotron 2": CallFormat(
        sign="<TOOLCALL>",
        syntax="json",
        start="<TOOLCALL>",
        end="</TOOLCALL>",
        is_list=True,
        separator=", ",
    ),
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
        channel_thinking=Thinking(f"{CHANNEL}analysis{BODY}", END),
        before_channels=(f"{START}assistant",),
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
        return self.calls.channel_thinking is not None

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
        is_awaiting = any(end.endswith(x.encode()) for x in form.calls.before_channels)
        return "open" if is_awaiting else "answer"
    if end.endswith((thinking.start + thinking.label).encode()):
        return "reasoning"
    return "open" if thinks and not end.endswith(thinking.end.encode()) else "answer"
