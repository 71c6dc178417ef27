"""The reply parser finds the same parts however its input is cut."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.chat.reply import ReplyParser

SCHEMAS = {"f": {"properties": {"s": {"type": "string"}, "n": {"type": ["number", "null"]}}}}
CASES = [
    ("open", "Plain <b> text ", [("content", "Plain <b> text ")]),
    ("open", "<think>\na\n</think>\n\nb", [("reasoning", "a"), ("content", "b")]),
    ("reasoning", "a</thin", [("reasoning", "a</thin")]),
    ("answer", "<think>a", [("content", "<think>a")]),
    (
        "reasoning",
        "a <tool_call></think>b\n"
        '<tool_call>\n{"name": "f", "arguments": {"s": "}\\"<"}}\n</tool_call>',
        [
            ("reasoning", "a <tool_call>"),
            ("content", "b"),
            ("call", "f"),
            ("arguments", '{"s": "}\\"<"}'),
        ],
    ),
    (
        "answer",
        '<tool_call>{"arguments": {"id":42}, "name": "f"}</tool_call>\n<tool_call>{"name": "g"}',
        [("call", "f"), ("arguments", '{"id": 42}'), ("call", "g"), ("arguments", "{}")],
    ),
    ("answer", "<tool_call>nonsense</tool_call>", [("content", "<tool_call>nonsense</tool_call>")]),
    (
        "answer",
        '<tool_call>\n<function=f>\n<parameter=s>\n"1"\n\n</parameter>\n<parameter=n>\n1.5\n'
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
        [
            ("call", "f"),
            ("arguments", '{"s": "\\"1\\"\\n", "n": 1.5}'),
            ("call", "g"),
            ("arguments", "{}"),
        ],
    ),
]


def parse(phase, pieces):
    parser = ReplyParser(phase, SCHEMAS)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.feed("", last=True)
    runs = itertools.groupby(parts, lambda part: part.kind)
    return [(kind, "".join(part.text for part in run)) for kind, run in runs]


@pytest.mark.parametrize(("phase", "text", "expected"), CASES)
def test_every_split(phase, text, expected):
    assert parse(phase, text) == expected
    for i, j in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        assert parse(phase, [text[:i], text[i:j], text[j:]]) == expected


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f", "arguments": '),
    *("<function=f>", "</function>", "<parameter=s>", "<parameter=n>", "</parameter>"),
    *'{}"\\<> \n1a',
]


@settings(max_examples=1500)
@given(st.sampled_from(["open", "reasoning", "answer"]), st.lists(st.sampled_from(FRAGMENTS)))
def test_malformed_replies_do_not_depend_on_the_split_either(phase, pieces):
    text = "".join(pieces)
    assert parse(phase, text) == parse(phase, [text]) == parse(phase, pieces)
