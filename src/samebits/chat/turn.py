"""A conversation to answer, in no API's terms, and the prompt that it becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..util import checks
from .formats import CALL, CALL_END, THINK, THINK_END
from .template import ChatTemplate, text_of
from .tools import Functions, schemas_of

END_MARK = "SAMEBITS_CONTINUES_HERE"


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
    template_variables: Mapping[str, Any] | None = None
    # The template writes its own special tokens; adding the tokenizer's would double BOS.
    add_special_tokens: bool = False
    continue_final_message: bool = False
    reply: ReplyRules | None = None  # without them, the reply is one text


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    text: str
    functions: Functions | None = None  # that the reply may call
    tags: list[str] = field(default_factory=list)  # that the reply's parser must get to see
    phase: str | None = None  # of a message that is continued


def prepare_prompt(turn: ChatTurn, template: ChatTemplate) -> ChatPrompt:
    functions, tags, variables = None, [], turn.template_variables
    if turn.reply:
        functions = _callable_functions(turn.tools, turn.reply, template)
        tags = [THINK, THINK_END, CALL, CALL_END] if functions else [THINK, THINK_END]
    if functions and functions.required:
        # A template that offers both forms should teach the one that is enforced.
        variables = {"tool_call_format": "json", **(variables or {})}
    if turn.continue_final_message:
        text, begun = _render_unfinished(turn, template, variables)
        phase = "reasoning" if begun.rfind(THINK) > begun.rfind(THINK_END) else None
        return ChatPrompt(text=text, functions=functions, tags=tags, phase=phase)
    text = template.render(turn.messages, turn.tools, variables)
    return ChatPrompt(text=text, functions=functions, tags=tags)


def _render_unfinished(
    turn: ChatTurn, template: ChatTemplate, variables: Mapping[str, Any] | None
) -> tuple[str, str]:
    """The prompt up to the end of the last message's content, and that content."""
    if (variables or {}).get("add_generation_prompt"):
        raise ValueError("continue_final_message cannot be combined with add_generation_prompt")
    *earlier, last = checks.items("a conversation", turn.messages) or [None]
    if not isinstance(last, Mapping) or last.get("content") is None:
        raise ValueError("continue_final_message needs a last message that has content")
    begun = text_of(last["content"])
    # The space shows whether the template trims content, as it then would have trimmed this.
    messages = [*earlier, {**last, "content": f"{begun}{END_MARK} "}]
    variables = {**(variables or {}), "add_generation_prompt": False}
    text, mark, rest = template.render(messages, turn.tools, variables).rpartition(END_MARK)
    if not mark:
        raise ValueError("continue_final_message cannot work: the template drops that message")
    return text if rest.startswith(" ") else text.rstrip(), begun


def _callable_functions(tools: Any, rules: ReplyRules, template: ChatTemplate) -> Functions | None:
    schemas = schemas_of(checks.items("tools", tools or []))
    if (name := rules.function) is not None:
        checks.one_of("the function in tool_choice", name, schemas)
        return Functions(schemas={name: schemas[name]}, required=True, parallel=False)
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
    return Functions(schemas=schemas, required=required, parallel=rules.parallel_calls)
