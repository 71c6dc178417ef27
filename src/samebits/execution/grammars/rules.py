"""Writes what a request asks of its output as a Lark grammar."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...chat.formats import CALL, CALL_END
from ...chat.tools import Functions
from ...params import StructuredOutputsParams
from . import limits
from .notations import lark_of, regex_rule
from .schemas.document import Document
from .schemas.fit import fit

if TYPE_CHECKING:  # writing a grammar needs no tokenizer, which is slow to import
    from ...text.tokenizer import Tokenizer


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
    form: StructuredOutputsParams | None, functions: Functions | None, tokenizer: "Tokenizer"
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
        if form.grammar is not None:
            return Grammar(lark_of(form.grammar))
        answer, gaps = _form_rule(form)
        return Grammar(f"start: {answer}", tuple(gaps))
    calls, call_gaps = _call_rules(functions, constraint.tag_ids)
    if form is None:
        return Grammar(f"start: calls\n{calls}", tuple(call_gaps))
    answer, gaps = _form_rule(form)
    return Grammar(f"start: calls | answer\nanswer: {answer}\n{calls}", (*gaps, *call_gaps))


def _form_rule(form: StructuredOutputsParams) -> tuple[str, list[str]]:
    if form.choice is not None:
        where = "structured_outputs.choice"
        limits.at_most(limits.MAX_CHOICES, len(form.choice), "strings", where)
        limits.at_most(limits.MAX_DATA_SIZE, sum(map(len, form.choice)), "characters", where)
        return " | ".join(map(_quote, form.choice)), []
    if form.regex is not None:
        return regex_rule(form.regex), []
    if form.grammar is not None:
        return f"%lark {{\n{lark_of(form.grammar)}\n}}", []
    [document] = _read({"the schema": {"type": "object"} if form.json_object else form.json})
    return fit(document, strict=True)


def _call_rules(functions: Functions, tag_ids: dict[str, int]) -> tuple[str, list[str]]:
    """Rules that define `calls`, in the Hermes form."""

    def tag(text: str) -> str:
        return f"<[{tag_ids[text]}]>" if text in tag_ids else json.dumps(text)

    limits.at_most(limits.MAX_FUNCTIONS, len(functions.schemas), "functions", "tools")
    heads = (f'\n{{"name": {_quote(name)}, "arguments": ' for name in functions.schemas)
    choices = " | ".join(f"{_quote(head)} arguments_{i}" for i, head in enumerate(heads))
    rules = [
        "calls: call" + (' ("\\n" call)*' if functions.parallel else ""),
        f'call: {tag(CALL)} ({choices}) "}}\\n" {tag(CALL_END)}',
    ]
    documents = _read(
        {f"the schema of {name!r}": x | {"type": "object"} for name, x in functions.schemas.items()}
    )
    unenforced = []
    for i, (name, document) in enumerate(zip(functions.schemas, documents, strict=True)):
        rule, gaps = fit(document, strict=name in functions.strict)
        rules.append(f"arguments_{i}: {rule}")
        unenforced += gaps
    return "\n".join(rules), unenforced


def _read(schemas: dict[str, Any]) -> list[Document]:
    """Check all against the limits, before any is compiled."""
    documents = [Document(schema, name) for name, schema in schemas.items()]
    size = len(json.dumps(list(schemas.values()), ensure_ascii=False, separators=(",", ":")))
    limits.at_most(limits.MAX_DATA_SIZE, size, "characters of JSON schema", "the request")
    return documents


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
