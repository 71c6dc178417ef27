"""Calls as models really write them, which is not always as their templates do."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.chat.formats import CALL_FORMATS, THINKING, ReplyFormat
from samebits.chat.reply import Reply
from samebits.chat.tools import Functions

PROPERTIES = {"path": {"type": "string"}, "lines": {"type": "integer"}, "tags": {"type": "array"}}
ADDRESS = {"anyOf": [{"$ref": "#/$defs/a~1b"}, {"properties": {"id": {"type": "integer"}}}]}
ADDRESS |= {"$defs": {"a/b": {"properties": {"zip": {"type": "string"}}}}}
SCHEMAS = {
    "f": {"properties": PROPERTIES},
    "g": ADDRESS,
    "fs:read": {"additionalProperties": {"type": "string"}},
}
PATH, READ = "<parameter=path>\na.txt\n</parameter>\n", ("f", {"path": "a.txt"})


def xml(parameters=PATH, name="f"):
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def form_of(name):
    return ReplyFormat(THINKING[name == "Gemma 4"], CALL_FORMATS[name])


def parsed(name, phase, pieces, strict=(), finish_reason="stop"):
    functions = Functions(schemas=SCHEMAS, required=False, parallel=True, strict=strict)
    reply = Reply(form_of(name), phase, functions, b"")
    for piece in pieces:
        reply.feed(piece, None)
    reply.feed("", finish_reason)
    message = reply.message()
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(x["name"], json.loads(x["arguments"])) for x in functions]
    return message.get("reasoning", ""), message["content"], calls


def hermes(arguments, ending="}\n</tool_call>"):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}{ending}'


def gemma(call):
    return f"<|tool_call>call:{call}<tool_call|>"


def lfm2(call):
    return f"<|tool_call_start|>[{call}]<|tool_call_end|>"


GEMMA_READ = gemma('f{path:<|"|>a.txt<|"|>}')
CALLS = [
    ("XML", xml().removeprefix("<tool_call>\n"), [READ]),
    ("XML", xml().removesuffix("</tool_call>") + xml(), [READ, READ]),
    ("XML", xml().replace("</function>", ""), [READ]),
    ("XML", xml().partition("\n</parameter>")[0], [READ]),
    ("XML", xml().replace("</parameter>\n", ""), [READ]),
    (
        "XML",
        xml("<parameter=path>\na.txt\n<parameter=lines>\n3\n</parameter>\n"),
        [("f", {"path": "a.txt", "lines": 3})],
    ),
    (
        "XML",
        xml(PATH.replace("a.txt", "see </parameter> here")),
        [("f", {"path": "see </parameter> here"})],
    ),
    (
        "XML",
        xml(PATH.replace("a.txt", "<parameter=x> </function>.")),
        [("f", {"path": "<parameter=x> </function>."})],
    ),
    ("XML", xml(PATH.replace("=path", '="path"'), '"f"'), [READ]),
    ("XML", xml("<parameter=path>a.txt</parameter>"), [READ]),
    (
        "XML",
        xml("<parameter=tags>\n['a', 1.5, None]\n</parameter>\n"),
        [("f", {"tags": ["a", 1.5, None]})],
    ),
    ("XML", xml(PATH.replace("a.txt", "['a']")), [("f", {"path": "['a']"})]),
    ("XML", xml("<parameter=zip>\n10115\n</parameter>\n", "g"), [("g", {"zip": "10115"})]),
    ("XML", xml("<parameter=any>\n1\n</parameter>\n", "fs:read"), [("fs:read", {"any": "1"})]),
    ("Hermes", hermes('{"path": "a.txt"}', "}") + hermes('{"path": "a.txt"}'), [READ, READ]),
    ("Hermes", hermes('{"path": "a.txt"', "</tool_call>"), [READ]),
    ("Hermes", hermes('{"path": "a.txt",}'), [READ]),
    ("Hermes", hermes("{'path': 'a.txt'}"), [READ]),
    ("Hermes", hermes('{"tags": [1, [2', ""), [("f", {"tags": [1, [2]]})]),
    ("Hermes", hermes('{"path": "a\n\\d"}'), [("f", {"path": "a\n\\d"})]),
    (
        "Hermes",
        hermes('{"lines": 1, "path": a.txt}'),
        [("f", {"lines": 1, "invalid_json": '"path": a.txt}'})],
    ),
    (
        "Gemma 4",
        gemma("f{map:{First step:1,xml:lang:true}}"),
        [("f", {"map": {"First step": 1, "xml:lang": True}})],
    ),
    ("Gemma 4", gemma("fs:read{}"), [("fs:read", {})]),
    ("Gemma 4", gemma('f{path:<|"|>a<tool_call|>b<|"|>}'), [("f", {"path": "a<tool_call|>b"})]),
    (
        "LFM2",
        lfm2("fs:read(a='''x'\n\"y''', b=\"\"\"z\"\"\")"),
        [("fs:read", {"a": "x'\n\"y", "b": "z"})],
    ),
    ("Harmony", '<|channel|>commentary to=functions.f<|message|>{"path": "a.txt"', [READ]),
]
REPLIES = [(name, "open", text, ("", "", calls)) for name, text, calls in CALLS] + [
    ("XML", "reasoning", f"I should read it.\n{xml()}", ("I should read it.", "", [READ])),
    ("XML", "reasoning", f"Hm.\n{xml()}\n</think>\n", ("Hm.", "", [READ])),
    ("XML", "reasoning", f"Maybe {xml()}? No.</think>Hi", (f"Maybe {xml()}? No.", "Hi", [])),
    ("XML", "reasoning", "I use <tool_call> tags.", ("I use <tool_call> tags.", "", [])),
    ("XML", "answer", f"I use <tool_call> tags.\n{xml()}", ("", "I use <tool_call> tags.", [READ])),
    ("XML", "answer", "Write <function=other> so.", ("", "Write <function=other> so.", [])),
    ("Gemma 4", "open", f"<|channel>thought\nHm.{GEMMA_READ}", ("Hm.", "", [READ])),
    ("Gemma 4", "open", "Hello<channel|>", ("", "Hello", [])),
    ("Gemma 4", "open", "Hello<|channel>thought\n<channel|>", ("", "Hello", [])),
    (
        "Gemma 4",
        "open",
        f"It's <|tool_call> here.{GEMMA_READ}",
        ("", "It's <|tool_call> here.", [READ]),
    ),
    (
        "Mistral",
        "open",
        'See [TOOL_CALLS] there.[TOOL_CALLS]f[ARGS]{"path": "a.txt"}',
        ("", "See [TOOL_CALLS] there.", [READ]),
    ),
]


@pytest.mark.parametrize(("name", "phase", "text", "expected"), REPLIES, ids=itertools.count())
def test_each_is_read_as_it_was_meant_however_it_is_cut(name, phase, text, expected):
    assert parsed(name, phase, text) == expected
    for cut in range(len(text)):
        assert parsed(name, phase, [text[:cut], text[cut:]]) == expected


def test_under_a_strict_tool_only_what_the_grammar_has_enforced_is_a_call():
    bare, value = xml().removeprefix("<tool_call>\n"), "a\n<parameter=lines>\n3"
    assert parsed("XML", "answer", [bare], ("f",)) == ("", bare, [])
    assert parsed("XML", "reasoning", [f"{xml()}</think>"], ("f",)) == (xml(), "", [])
    assert parsed("XML", "answer", [xml(PATH.replace("a.txt", value))], ("f",))[2] == [
        ("f", {"path": value})
    ]


def test_a_call_in_reasoning_that_a_limit_cuts_stays_a_thought():
    assert parsed("XML", "reasoning", [xml()], finish_reason="length") == (xml(), "", [])


OPENINGS = {
    "XML": "<tool_call><function=f>",
    "Hermes": hermes("{", ""),
    "Mistral": "[TOOL_CALLS]f[ARGS]",
    "Harmony": "<|channel|>commentary to=functions.f<|message|>",
}
PIECES = [
    *'{}[]":,\\<1e.- \n',
    '"a":',
    "true",
    "\\u00e9",
    "</tool_call>",
    "<parameter=tags>",
    "<parameter=path>",
    "</parameter>",
    "</function>",
]


@settings(max_examples=400)
@pytest.mark.parametrize("name", OPENINGS)
@given(st.lists(st.sampled_from(PIECES), max_size=20))
def test_a_reply_that_ends_by_itself_has_arguments_that_are_whole_json(name, pieces):
    text = OPENINGS[name] + "".join(pieces)
    found = parsed(name, "open", text)
    assert found == parsed(name, "open", [text]) and isinstance(found[2][0][1], dict)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(st.text(), VALUES, max_size=3), st.sampled_from([None, 1]))
def test_valid_json_streams_unchanged(arguments, indent):
    functions = Functions(schemas=SCHEMAS, required=False, parallel=True)
    reply, text = (
        Reply(form_of("Hermes"), "answer", functions, b""),
        json.dumps(arguments, indent=indent),
    )
    for character in hermes(text, ""):
        reply.feed(character, None)
    assert reply.blocks[0].text == text
