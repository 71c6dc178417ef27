"""Whatever a model writes, the parser ends, and finds the same however the stream is cut."""

import itertools
import json
import re

from support.fuzzing import chances, damage_bytes, damage_value
from support.walking import functions_for, random_answers

from samebits.chat.formats import CALL_FORMATS, ReplyFormat
from samebits.chat.parsing.parser import ReplyParser
from samebits.grammars.rules import Constraint, Grammar, write_grammar

SCHEMAS = [{"properties": {"s": {"enum": ["a"]}, "n": {"anyOf": [{"type": ["number", "null"]}]}}}]
CALLS = [
    {"name": "f", "arguments": {"s": 'a"}<', "n": [1.5, {}]}},
    {"parameters": '{"n": 1}', "name": "g"},
]
XML = "<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=n>\n{}\n</parameter>\n</function>"


def parse(phase, schema, pieces, form=None):
    parser = ReplyParser(form or ReplyFormat(), phase, {"f": schema})
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.feed("", "stop")
    runs = itertools.groupby(parts, lambda part: part.kind)
    return [(kind, "".join(part.text for part in run)) for kind, run in runs]


def test_damaged_replies():
    kinds = set()
    for chance in chances(1500):
        call = json.dumps(damage_value(chance, CALLS))
        bodies = chance.choices([call, XML.format(call)], k=2)
        text = "<think>\nhm\n</think>\n\nSo " + "".join(
            f"<tool_call>\n{body}\n</tool_call>\n" for body in bodies
        )
        text = damage_bytes(chance, text.encode()).decode(errors="replace")
        cuts = [0, *sorted(chance.choices(range(len(text) + 1), k=40)), len(text)]
        phase, schema = (
            chance.choice(["open", "reasoning", "answer"]),
            damage_value(chance, SCHEMAS),
        )
        whole = parse(phase, schema, [text])
        assert parse(phase, schema, [text[a:b] for a, b in itertools.pairwise(cuts)]) == whole
        kinds |= {kind for kind, _ in whole}
    assert kinds == {"reasoning", "content", "call", "arguments"}


def test_damaged_calls_in_every_familys_form():
    properties = {
        "s": {"enum": ['a"}<', "b"]},
        "n": {"type": "array", "items": {"type": "boolean"}},
    }
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    functions, samples = functions_for({"f": schema | {"required": ["s"]}}, {"f"}, True, True), {}
    for calls in CALL_FORMATS.values():
        lark = write_grammar(Constraint(functions=functions, format=ReplyFormat(calls=calls))).lark
        # A random walk would never leave the free text of a channel's reasoning.
        grammar = Grammar(re.sub(r'\("(analysis|<\|content_thinking\|>)".*?\)\? ', "", lark))
        samples[calls] = list(random_answers(grammar, 3))
    called = set()
    for chance in chances(1500):
        calls = chance.choice(list(samples))
        text = damage_bytes(chance, chance.choice(samples[calls]).encode()).decode(errors="replace")
        cuts = [0, *sorted(chance.choices(range(len(text) + 1), k=20)), len(text)]
        whole = parse("open", schema, [text], form := ReplyFormat(calls=calls))
        assert (
            parse("open", schema, [text[a:b] for a, b in itertools.pairwise(cuts)], form) == whole
        )
        called |= {calls for kind, _ in whole if kind == "call"}
    assert called == samples.keys()
