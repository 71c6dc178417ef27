"""A conversation to answer, in no API's terms, and the prompt that it becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..util import checks
from .content import ImageParts, text_of
from .formats import CALL, CALL_END, THINK, THINK_END
from .template import ChatTemplate
from .tools import Functions, schemas_of, strict_names


@dataclass(frozen=True, kw_only=True)
class ReplyRules:
    """For a reply that is split into reasoning, content and calls."""

    tool_choice: Literal["none", "auto", "required"] = "auto"
    function: str | None = None  # the one that must be called
    parallel_calls: bool = True


@dataclass(frozen=True, kw_only=True)
class ChatTurn:
    messages: Any
    tools: Any = None
    template: str | None = None  # in place of the engine's
    template_variables: Mapping[str, Any] | None = None
    # The template writes its own special tokens; adding the tokenizer's would double BOS.
    add_special_tokens: bool = False
    continue_final_message: bool = False
    reply: ReplyRules | None = None  # without them, the reply is one text


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    text: str
    images: dict[int, Any] = field(default_factory=dict)  # by which placeholder stands for each
    functions: Functions | None = None  # that the reply may call
    tags: list[str] = field(default_factory=list)  # that the reply's parser must get to see
    phase: str | None = None  # of a message that is continued


def prepare_prompt(
    turn: ChatTurn, template: ChatTemplate, placeholder: str | None = None
) -> ChatPrompt:
    """A model that takes images has a `placeholder` for them."""
    if turn.template is not None:
        template = template.replaced_by(turn.template)
    functions, tags, variables = None, [], turn.template_variables
    if turn.reply:
        functions = _callable_functions(turn.tools, turn.reply, template)
        tags = [THINK, THINK_END, CALL, CALL_END] if functions else [THINK, THINK_END]
    if functions and functions.required:
        # A template that offers both forms should teach the one that is enforced.
        variables = {"tool_call_format": "json", **(variables or {})}
    phase = None
    if turn.continue_final_message:
        variables = {"add_generation_prompt": False, **(variables or {})}
        variables["continue_final_message"] = True
    parts = ImageParts(placeholder) if placeholder else None
    text = template.render(turn.messages, turn.tools, variables, parts)
    text, images = parts.find(text) if parts else (text, {})
    if turn.continue_final_message and turn.reply:
        begun = text_of(turn.messages[-1].get("content") or "", parts)
        phase = "reasoning" if begun.rfind(THINK) > begun.rfind(THINK_END) else None
    return ChatPrompt(text=text, images=images, functions=functions, tags=tags, phase=phase)


def _callable_functions(tools: Any, rules: ReplyRules, template: ChatTemplate) -> Functions | None:
    tools = checks.items("tools", tools or [])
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
    if not required and not template.tags_calls:
        raise ValueError(
            "this model's chat template writes tool calls in a form that cannot be parsed; "
            'name a function in tool_choice, or use "required"'
        )
    return Functions(
        schemas=schemas, strict=strict, required=required, parallel=rules.parallel_calls
    )
