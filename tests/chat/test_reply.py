"""The reply parser finds the same parts however its input is cut."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.chat.formats import CALL_FORMATS, THINKING, ReplyFormat
from samebits.chat.parsing.parser import ReplyParser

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
    (
        "answer",
        '<tool_call>[{"name": "f", "arguments": {"n": 1}}, {"name": "g"}]</tool_call>',
        [("call", "f"), ("arguments", '{"n": 1}'), ("call", "g"), ("arguments", "{}")],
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


def parse(phase, pieces, form=None, finish_reason="stop", schemas=SCHEMAS):
    parser = ReplyParser(form or ReplyFormat(), phase, schemas)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.feed(
        "", finish_reason
    )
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


F, G = [("call", "f"), ("arguments", '{"n": 1}')], [("call", "g"), ("arguments", "{}")]
HMM = [("reasoning", "Hmm")]
# As the models write them, where that differs from what their templates print.
OTHERS = [
    ("Llama 3", 0, ' {"name": "f", "parameters": {"n": 1}}; {"name": "f"}', [*F, F[0], G[1]]),
    ("Llama 3", 0, '{"type": "function", "name": "f", "parameters": {"n": 1}}', F),
    ("Llama 3", 0, '{"name": "Ann", "parameters": {}} is', None),
    ("Mistral", 2, '[THINK]Hmm[/THINK][TOOL_CALLS]f[CALL_ID]abc[ARGS]{"n": 1}', HMM + F),
    ("Mistral, listed", 0, '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "a"}]', F),
    ("Phi-4-mini", 0, '<|tool_call|>[{"name": "f", "arguments": {"n": 1}},{"name": "g"}]', F + G),
    ("LFM2", 0, "<|tool_call_start|>[f(n=1), g()]<|tool_call_end|>Hi", [*F, *G, ("content", "Hi")]),
    ("LFM2", 0, "<|tool_call_start|>[f(n=print(1))]<|tool_call_end|>", None),
    (
        "Gemma 4",
        1,
        "<|channel>thought\nHmm\n<channel|><|tool_call>call:f{n:1}<tool_call|>",
        HMM + F,
    ),
    (
        "GLM 4.5",
        0,
        "\n<think>Hmm</think>\nHi\n<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n"
        "</tool_call>\n<tool_call>g\n</tool_call>",
        [*HMM, ("content", "Hi"), *F, *G],
    ),
    (
        "GLM 4.7",
        0,
        "<tool_call>f<arg_key>s</arg_key><arg_value>1</arg_value> <b></arg_value></tool_call>",
        [F[0], ("arguments", '{"s": "1</arg_value> <b>"}')],
    ),
    ("GLM 4.7", 0, '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>', F),
    ("GLM 4.7", 0, "<tool_call>is a tag</tool_call>", None),
    (
        "MiniMax",
        0,
        '<think>Hmm</think><minimax:tool_call>\n<invoke name="f">\n<parameter name="n">1'
        "</parameter>\n</invoke>\n<invoke name=g>\n</invoke>\n</minimax:tool_call>",
        HMM + F + G,
    ),
    (
        "DeepSeek 4",
        0,
        'Hi\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="g">\n<｜DSML｜parameter name="a" '
        'string="true">1</｜DSML｜parameter>\n<｜DSML｜parameter name="b" string="false">[1]'
        "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
        [("content", "Hi"), G[0], ("arguments", '{"a": "1", "b": [1]}')],
    ),
    (
        "DeepSeek 3",
        0,
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"n": 1}\n```'
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        F,
    ),
    (
        "Kimi K2",
        0,
        "<|tool_calls_section_begin|><|tool_call_begin|> functions.f:12 "
        '<|tool_call_argument_begin|> {"n": 1} <|tool_call_end|><|tool_call_begin|>functions.g:13'
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
        F + G,
    ),
    (
        "Inkling",
        0,
        "<|content_thinking|>Hmm<|end_message|><|message_model|><|content_text|>Hi<|end_message|>"
        '<|message_model|>f<|content_invoke_tool_json|>{"name":"f","args":{"n": 1}}<|end_message|>',
        [*HMM, ("content", "Hi"), *F],
    ),
    (
        "Harmony",
        0,
        "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "Hi<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json"
        '<|message|>{"n": 1}',
        [*HMM, ("content", "Hi"), *F],
    ),
]


@pytest.mark.parametrize(("name", "thinking", "text", "expected"), OTHERS)
def test_the_other_formats_whole_and_cut_by_a_limit(name, thinking, text, expected):
    form = ReplyFormat(THINKING[thinking], CALL_FORMATS[name])
    for cut in range(len(text) + 1):
        assert parse("open", [text[:cut], text[cut:]], form) == (expected or [("content", text)])
        shown = dict(parse("open", text[:cut], form, "length")).get("content", "")
        assert not expected or shown.strip() in ("", "H", "Hi") or cut < 10


def test_a_call_that_a_limit_cuts_leaves_no_markup():
    text = 'Hi\n<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
    for cut in range(2, len(text)):
        assert dict(parse("open", text[:cut], finish_reason="length"))["content"].strip() == "Hi"


def test_an_xml_value_takes_its_type_through_a_reference():
    schema = {"properties": {"s": {"$ref": "#/$defs/S"}}, "$defs": {"S": {"enum": ["1", "2"]}}}
    text = "<tool_call><function=f><parameter=s>1</parameter></function></tool_call>"
    assert parse("answer", text, schemas={"f": schema})[1] == ("arguments", '{"s": "1"}')


@settings(max_examples=300)
@pytest.mark.parametrize("name", CALL_FORMATS)
@given(st.data(), st.sampled_from(["stop", "length"]))
def test_nor_do_malformed_replies_in_any_format(name, data, finish_reason):
    form = ReplyFormat(data.draw(st.sampled_from(THINKING)), CALL_FORMATS[name])
    tags, frame = form.tags(True) * 3, form.calls.frame or ()
    frame = frame and [*frame[:3], *(frame.pairs or ())] * 2
    pieces = data.draw(
        st.lists(st.sampled_from([*tags, *FRAGMENTS[4:], *'f([]):,="', *frame]), max_size=25)
    )
    cuts = ("".join(pieces), ["".join(pieces)], pieces)
    found = [parse("open", own, form, finish_reason) for own in cuts]
    parser = ReplyParser(form, "open", SCHEMAS)
    runs = itertools.groupby(parser.feed(cuts[0], finish_reason), lambda part: part.kind)
    at_once = [(kind, "".join(part.text for part in run)) for kind, run in runs]
    assert found == [at_once] * 3
