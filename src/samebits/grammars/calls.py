"""Lark rules for a reply that has tool calls, in each family's form."""

import json
from typing import Any

from ..chat import formats
from ..chat.formats import BODY, CHANNEL, CONSTRAIN, END, START, CallFormat, Frame
from ..chat.tools import Functions
from . import limits
from .arguments import XML, Arguments, Rules, quote
from .schemas.document import Document

TEXT = "/(?s:.*)/"


def reply_rule(
    rules: Rules, form: CallFormat, functions: Functions | None, answer: str | None
) -> str:
    """The rule for a reply: calls, or the `answer`.

    If neither is required, any text may surround the calls.
    """
    is_free = answer is None and not (functions and functions.required)
    call = _any_call(rules, form, functions) if functions else None
    if form.syntax == "harmony":
        return _channels(rules, call, rules.add(TEXT, "TEXT") if is_free else answer)
    if form.syntax == "inkling":
        return _blocks(rules, call, answer, is_free, bool(functions and functions.parallel))
    assert functions and call
    is_section = form.is_list or bool(form.frame and form.frame.before_name)
    is_chained = functions.parallel and (is_section or not is_free)
    rest = _after_start(rules, form, call, is_chained)
    if not is_free:
        return " | ".join(filter(None, (f"{rules.tag(form.start)} {rest}", answer)))
    if not form.start:
        like_a_call = r'/\s*\{\s*"(name|type)"(?s:.*)/'
        return f"{rest} | {rules.add(f'{TEXT} & ~{like_a_call}', 'TEXT')}"
    text = rules.add(TEXT, "TEXT")
    rules.lines.append(f"spelt_start[lazy]: {text} {quote(form.start)}")
    _, from_token = rules.at_first_token(form.start)  # the free text takes all that comes before
    by_token = f" | {text} {from_token}" if from_token else ""
    if not functions.parallel:
        return f"{text} | (spelt_start{by_token}) {rest}"
    # A model that wants to go on in words must be able to, or it would call for ever.
    return f"((spelt_start{by_token}) {rest})* {text}"


def read_schemas(schemas: dict[str, Any]) -> list[Document]:
    """Check every schema against the limits, before any is compiled."""
    documents = [Document(schema, name) for name, schema in schemas.items()]
    size = len(json.dumps(list(schemas.values()), ensure_ascii=False, separators=(",", ":")))
    limits.at_most(limits.MAX_DATA_SIZE, size, "characters of JSON schema", "the request")
    return documents


def _after_start(rules: Rules, form: CallFormat, call: str, parallel: bool) -> str:
    separator = quote(form.separator) if form.separator else ""
    repeats = parallel and form.separator is not None
    if form.frame and form.frame.before_name:
        further, padding = f"({separator} {call})*" if repeats else "", rules.tag(form.padding)
        return f"{padding} {call} {further} {padding} {rules.tag(form.end)}"
    if form.is_list:
        opening = '" "? "["' if form.syntax == "json" else '"["'
        further = f"({separator} {call})*" if repeats else ""
        return f'{opening} {call} {further} "]" {rules.tag(form.end)}'
    one = f"{call} {rules.tag(form.end)}"
    return f"{one} ({separator} {rules.tag(form.start)} {one})*" if repeats else one


def _any_call(rules: Rules, form: CallFormat, functions: Functions) -> str:
    limits.at_most(limits.MAX_FUNCTIONS, len(functions.schemas), "functions", "tools")
    documents = read_schemas(
        {f"the schema of {name!r}": x | {"type": "object"} for name, x in functions.schemas.items()}
    )
    calls = []
    for name, document in zip(functions.schemas, documents, strict=True):
        try:
            calls.append(_call(rules, form, name, document, name in functions.strict))
        except (TypeError, AttributeError):  # a keyword has a value of the wrong kind
            raise ValueError(f"{document.name} is not a valid JSON schema") from None
    return rules.add(" | ".join(calls))


def _call(rules: Rules, form: CallFormat, name: str, document: Document, strict: bool) -> str:
    arguments, padding = Arguments(rules, document, strict), form.padding
    match form.syntax:
        case "json":
            head = f'{padding}{{"name": {quote(name)}, "{form.arguments_key}": '
            return f"{quote(head)} {rules.json(document, strict)} {quote('}' + padding)}"
        case "named json":
            return f"{quote(name)} {rules.tag('[ARGS]')} {rules.json(document, strict)}"
        case "xml":
            head, tail = f"\n<function={name}>\n", "</function>\n"
            return f"{quote(head)} {arguments.pairs(XML)} {quote(tail)}"
        case "framed":
            assert form.frame
            pairs = form.frame.pairs
            body = arguments.pairs(pairs) if pairs else rules.json(document, strict)
            return _framed(rules, form.frame, name, body)
        case "inkling":
            head = quote(f'{{"name":{quote(name)},"args":')
            body = f'{head} {rules.json(document, strict)} "}}"'
            return f"{quote(name)} {rules.tag(formats.INVOKE)} {body}"
        case "python":
            return f'{quote(name + "(")} {arguments.python()} ")"'
        case "gemma":
            return f"{quote('call:' + name)} {arguments.gemma()}"
        case "harmony":
            head = f'{quote(f"commentary to=functions.{name} ")} {rules.tag(CONSTRAIN)} "json"'
            return f"{head} {rules.tag(BODY)} {rules.json(document, strict)}"


def _framed(rules: Rules, frame: Frame, name: str, arguments: str) -> str:
    named = f"{quote(f'functions.{name}:')} /[0-9]{{1,4}}/" if frame.is_numbered else quote(name)
    head = f"{rules.tag(frame.before_name)} {named} {rules.tag(frame.after_name)}"
    return f"{head} {arguments} {rules.tag(frame.after_call)}"


def _until(rules: Rules, end: str) -> str:
    """The rule for any text and then a tag."""
    if end in rules.tag_ids:
        return f"{rules.add(TEXT, 'TEXT')} {rules.tag(end)}"
    name = f"until_{len(rules.lines)}"
    rules.lines.append(f"{name}[lazy]: {TEXT} {quote(end)}")
    return name


def _blocks(
    rules: Rules, call: str | None, answer: str | None, is_free: bool, repeats: bool
) -> str:
    """Inkling's reply. Some templates leave the first block's opening to the model."""
    opening, end = rules.tag(formats.MODEL_BLOCK), rules.tag(formats.END_BLOCK)
    text, start_of_words = _until(rules, formats.END_BLOCK), rules.tag(formats.WORDS)
    calls = call and f"{call} {end}" + (f" ({opening} {call} {end})*" if repeats else "")
    words = answer and f"{start_of_words} {answer} ({end})?"
    if is_free:
        words = f"{start_of_words} {text} ({opening} {calls})?"
    thoughts = f"{rules.tag(formats.THOUGHTS)} {text} {opening}"
    return f"({opening})? ({thoughts})? ({' | '.join(filter(None, (calls, words)))})"


def _channels(rules: Rules, call: str | None, answer: str | None) -> str:
    channel, body, thoughts = rules.tag(CHANNEL), rules.tag(BODY), _until(rules, END)
    analysis = f'"analysis" {body} {thoughts} {rules.tag(START)} "assistant" {channel}'
    endings = filter(None, (call, answer and f'"final" {body} {answer}'))
    return f"{channel} ({analysis})? ({' | '.join(endings)})"
