"""Writes what a request asks of its output as a Lark grammar."""

import json
from dataclasses import dataclass, field
from typing import Any

import llguidance

from ...chat.formats import CALL, CALL_END
from ...chat.tools import Functions
from ...params import StructuredOutputsParams
from ...text.tokenizer import Tokenizer

# Left unbounded, a model can spend its whole answer on whitespace.
JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,24}"}
LIMITS = llguidance.LLParserLimits(verbose_errors=False)


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """What an output must follow, as plain data."""

    form: StructuredOutputsParams | None = None
    functions: Functions | None = None
    tag_ids: dict[str, int] = field(default_factory=dict)  # the tags that are single tokens


@dataclass(frozen=True)
class Grammar:
    lark: str
    unenforced: tuple[str, ...] = ()  # what it leaves out, for the log


def constraint_for(
    form: StructuredOutputsParams | None, functions: Functions | None, tokenizer: Tokenizer
) -> Constraint | None:
    """Calls are enforced if one is required, or as the alternative to a form."""
    tag_ids = {tag: token for tag in (CALL, CALL_END) for token in tokenizer.ids_of(tag)}
    if functions and functions.required:
        return Constraint(functions=functions, tag_ids=tag_ids)
    return Constraint(form=form, functions=functions, tag_ids=tag_ids) if form else None


def write_grammar(constraint: Constraint) -> Grammar:
    """Raises ValueError for what cannot be enforced."""
    form, functions = constraint.form, constraint.functions
    if functions is None:
        assert form
        return Grammar(f"start: {_form_rule(form)}")
    calls = _call_rules(functions, constraint.tag_ids)
    if form is None:
        return Grammar(f"start: calls\n{calls}")
    return Grammar(f"start: calls | answer\nanswer: {_form_rule(form)}\n{calls}")


def _form_rule(form: StructuredOutputsParams) -> str:
    if form.choice is not None:
        return " | ".join(map(_quote, form.choice))
    if form.regex is not None:
        return f"/{llguidance.regex_to_lark(form.regex, 'dw')}/"
    return _json_rule({"type": "object"} if form.json_object else form.json)


def _json_rule(schema: Any) -> str:
    # Any options of the schema's own are replaced, since `lenient` would drop keywords.
    return f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}"


def _call_rules(functions: Functions, tag_ids: dict[str, int]) -> str:
    """Rules that define `calls`, in the Hermes form."""

    def tag(text: str) -> str:
        return f"<[{tag_ids[text]}]>" if text in tag_ids else json.dumps(text)

    heads = (f'\n{{"name": {_quote(name)}, "arguments": ' for name in functions.schemas)
    choices = " | ".join(f"{_quote(head)} arguments_{i}" for i, head in enumerate(heads))
    rules = [
        "calls: call" + (' ("\\n" call)*' if functions.parallel else ""),
        f'call: {tag(CALL)} ({choices}) "}}\\n" {tag(CALL_END)}',
    ]
    for i, schema in enumerate(functions.schemas.values()):
        rules.append(f"arguments_{i}: {_json_rule(schema | {'type': 'object'})}")
    return "\n".join(rules)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
