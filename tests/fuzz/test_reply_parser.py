"""Whatever a model writes, the parser ends, and finds the same however the stream is cut."""

import itertools
import json

from support.fuzzing import chances, damage_bytes, damage_value

from samebits.chat.formats import ReplyFormat
from samebits.chat.parsing.parser import ReplyParser

SCHEMAS = [{"properties": {"s": {"enum": ["a"]}, "n": {"anyOf": [{"type": ["number", "null"]}]}}}]
CALLS = [
    {"name": "f", "arguments": {"s": 'a"}<', "n": [1.5, {}]}},
    {"parameters": '{"n": 1}', "name": "g"},
]
XML = "<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=n>\n{}\n</parameter>\n</function>"


def parse(phase, schema, pieces):
    parser = ReplyParser(ReplyFormat(), phase, {"f": schema})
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
