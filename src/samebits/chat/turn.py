"""A conversation to answer, in no API's terms, and the prompt that it becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from ..util import checks
from .content import ImageParts, text_of
from .formats import HERMES, THINK, CallFormat, ReplyFormat, call_format_of
from .history import plain_message
from .template import ChatTemplate
from .tools import Functions, schemas_of, strict_names


@dataclass(frozen=True, kw_only=True)
class ReplyRules:
    """How a reply is split into reasoning, content and calls, and which calls it may make."""

    # None acts as "auto", but leaves tools and calls of an unknown form as they are.
    tool_choice: Literal["none", "auto", "required"] | None = "auto"
    function: str | None = None  # the function that must be called
    parallel_calls: bool = True

    @classmethod
    def of(cls, tool_choice: Any, parallel_calls: bool = True) -> "ReplyRules":
        """The rules for OpenAI's `tool_choice`."""
        if isinstance(tool_choice, Mapping) and isinstance(tool_choice.get("function"), Mapping):
            name = checks.text("the function in tool_choice", tool_choice["function"].get("name"))
            return cls(function=name)
        checks.one_of("tool_choice", tool_choice, ("none", "auto", "required", None))
        return cls(tool_choice=tool_choice, parallel_calls=parallel_calls)

    @property
    def requires_call(self) -> bool:
        return self.function is not None or self.tool_choice == "required"


@dataclass(frozen=True, kw_only=True)
class ChatTurn:
    messages: Any
    tools: Any = None
    template: str | None = None  # in place of the engine's
    template_variables: Mapping[str, Any] | None = None
    # The template writes its own special tokens; adding the tokenizer's would double BOS.
    add_special_tokens: bool = False
    continue_final_message: bool = False
    reply: ReplyRules | None = None  # None leaves the reply as one text
    # Whether the output's text keeps the special tokens that a parser reads.
    shows_tags: bool = True
    time: datetime | None = None  # what a template that reads the clock sees; by default, now


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    text: str
    # Keyed by the index of each one's placeholder.
    images: dict[int, Any] = field(default_factory=dict)
    functions: Functions | None = None  # the functions that the reply may call
    format: ReplyFormat
    thinks: bool  # whether the template has reasoning tags
    phase: str | None = None  # the phase in which a continued message stands


def prepare_prompt(
    turn: ChatTurn, template: ChatTemplate, placeholder: str | None = None
) -> ChatPrompt:
    """Render a turn. `placeholder` is the model's image placeholder, if it takes images."""
    if turn.template is not None:
        template = template.replaced_by(turn.template)
    if turn.time:
        template = template.at(turn.time)
    if not isinstance(variables := turn.template_variables, Mapping | None):
        checks.refuse("chat_template_kwargs", "a dict", variables)
    if turn.reply and turn.reply.requires_call:  # only JSON's schemas can be enforced whole
        variables = {"tool_call_format": "json", **(variables or {})}
    variables = {**template.defaults, **(variables or {})}
    calls, functions = call_format_of(template.source(bool(turn.tools))), None
    if turn.reply and turn.tools:
        calls = template.capabilities(True, variables).call_format
    if turn.reply:
        functions = _callable_functions(turn.tools, turn.reply, calls)
    form = ReplyFormat(template.thinking or THINK, calls or HERMES)
    phase = None
    if turn.continue_final_message:
        variables = {"add_generation_prompt": False, **variables}
        variables["continue_final_message"] = True
    parts = ImageParts(placeholder) if placeholder else None
    text = template.render(turn.messages, turn.tools, variables, parts)
    text, images = parts.find(text) if parts else (text, {})
    if turn.continue_final_message and turn.reply:
        begun = text_of(plain_message(list(turn.messages)[-1]).get("content") or "", parts)
        phase = (
            "reasoning"
            if begun.rfind(form.thinking.start) > begun.rfind(form.thinking.end)
            else None
        )
    return ChatPrompt(
        text=text,
        images=images,
        functions=functions,
        format=form,
        thinks=template.thinking is not None,
        phase=phase,
    )


def _callable_functions(
    tools: Any, rules: ReplyRules, calls: CallFormat | None
) -> Functions | None:
    tools = checks.items("tools", tools or [])
    is_usual = all(isinstance(tool, Mapping) and "function" in tool for tool in tools)
    if rules.tool_choice is None and not (is_usual and calls):
        return None
    schemas, strict = schemas_of(tools), strict_names(tools)
    if (name := rules.function) is not None:
        checks.one_of("the function in tool_choice", name, schemas)
        return Functions(
            schemas={name: schemas[name]}, strict=strict, required=True, parallel=False
        )
    required = rules.tool_choice == "required"
    if required and not schemas:
        raise ValueError('tool_choice "required" needs tools')
    if rules.tool_choice == "none" or not schemas:
        return None
    if not required and not calls:
        raise ValueError(
            "this model's chat template writes tool calls in a form that cannot be parsed; "
            'name a function in tool_choice, or use "required"'
        )
    return Functions(
        schemas=schemas, strict=strict, required=required, parallel=rules.parallel_calls
    )
