"""Writes what a request asks of its output as a Lark grammar."""

import json
from typing import Any

import llguidance

from ...chat.formats import CALL, CALL_END
from ...chat.tools import Functions
from ...params import StructuredOutputsParams
from ...text.tokenizer import Tokenizer

# Left unbounded, a model can spend its whole answer on whitespace.
JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,24}"}


def grammar_for(
    form: StructuredOutputsParams | None, functions: Functions | None, tokenizer: Tokenizer
) -> str | None:
    """Calls are enforced if one is required, or as the alternative to a form."""
    if functions and functions.required:
        return f"start: calls\n{_call_rules(functions, tokenizer)}"
    if functions and form:
        answer = f"answer: {_form_rule(form)}"
        return f"start: calls | answer\n{answer}\n{_call_rules(functions, tokenizer)}"
    return f"start: {_form_rule(form)}" if form else None


def _form_rule(form: StructuredOutputsParams) -> str:
    if form.choice is not None:
        return " | ".join(map(_quote, form.choice))
    if form.regex is not None:
        return f"/{llguidance.regex_to_lark(form.regex, 'dw')}/"
    return _json_rule({"type": "object"} if form.json_object else form.json)


def _json_rule(schema: Any) -> str:
    # Any options of the schema's own are replaced, since `lenient` would drop keywords.
    return f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}"


def _call_rules(functions: Functions, tokenizer: Tokenizer) -> str:
    """Rules that define `calls`, in the Hermes form."""

    def tag(text: str) -> str:
        return next((f"<[{token}]>" for token in tokenizer.ids_of(text)), json.dumps(text))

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
