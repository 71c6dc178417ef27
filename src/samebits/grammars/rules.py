"""Writes what a request asks of its output as a Lark grammar."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..chat.formats import ReplyFormat
from ..chat.tools import Functions
from ..params import StructuredOutputsParams
from . import limits
from .arguments import Rules, quote
from .calls import read_schemas, reply_rule
from .notations import lark_of, regex_rule
from .schemas.fit import fit

if TYPE_CHECKING:  # writing a grammar needs no tokenizer, which is slow to import
    from ..text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """What an output must follow, as plain data."""

    form: StructuredOutputsParams | None = None
    functions: Functions | None = None
    format: ReplyFormat = field(default_factory=ReplyFormat)
    tag_ids: dict[str, int] = field(default_factory=dict)  # the tags that are single tokens

    @property
    def allows_prose(self) -> bool:
        return self.form is None and not (self.functions and self.functions.required)


@dataclass(frozen=True)
class Grammar:
    lark: str
    unenforced: tuple[str, ...] = ()  # the keywords left out, for the log


def constraint_for(
    form: StructuredOutputsParams | None,
    functions: Functions | None,
    tokenizer: "Tokenizer",
    reply: ReplyFormat,
) -> Constraint | None:
    """The constraint for a form and functions, or None.

    Calls are enforced if one is required or strict, or if they are the alternative to a form.
    """
    if functions and functions.required:
        form = None
    elif not form and not (functions and functions.strict):
        return None
    tag_ids = {tag: token for tag in reply.tags(True) for token in tokenizer.ids_of(tag)}
    return Constraint(form=form, functions=functions, format=reply, tag_ids=tag_ids)


def write_grammar(constraint: Constraint) -> Grammar:
    """Write a constraint as a grammar. Raises ValueError if it cannot be enforced."""
    form, rules, answer = constraint.form, Rules(constraint.tag_ids), None
    is_whole_reply = constraint.functions is None and not constraint.format.has_channels
    if form and form.grammar is not None and is_whole_reply:
        return Grammar(lark_of(form.grammar))
    if form:
        answer, rules.gaps = _form_rule(form)
    if not is_whole_reply:
        named = rules.add(answer) if answer else None
        answer = reply_rule(rules, constraint.format.calls, constraint.functions, named)
    return Grammar("\n".join([f"start: {answer}", *rules.lines]), tuple(rules.gaps))


def _form_rule(form: StructuredOutputsParams) -> tuple[str, list[str]]:
    if form.choice is not None:
        where = "structured_outputs.choice"
        limits.at_most(limits.MAX_CHOICES, len(form.choice), "strings", where)
        limits.at_most(limits.MAX_DATA_SIZE, sum(map(len, form.choice)), "characters", where)
        return " | ".join(map(quote, form.choice)), []
    if form.regex is not None:
        return regex_rule(form.regex), []
    if form.grammar is not None:
        return f"%lark {{\n{lark_of(form.grammar)}\n}}", []
    [document] = read_schemas({"the schema": {"type": "object"} if form.json_object else form.json})
    return fit(document, strict=True)
