"""Structured output through `LLM`. A random model would never produce these forms unaided."""

import json
import re

import jsonschema
import pytest
from support.driving import run

from samebits import SamplingParams, StructuredOutputsParams

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tag": {"type": "string", "maxLength": 4}},
    "required": ["ok", "tag"],
    "additionalProperties": False,
}


def outputs(llm, form, **params):
    structure = StructuredOutputsParams(**form)
    defaults = {"n": 6, "seed": 0, "max_tokens": 300, "structured_outputs": structure}
    return run(llm, "hi", SamplingParams(**defaults | params)).outputs


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)])
def test_json_schema(llm, schema):
    for output in outputs(llm, {"json": schema}):
        jsonschema.validate(json.loads(output.text), SCHEMA)
        assert output.finish_reason == "stop"


def test_json_object(real):
    [output] = outputs(
        real,
        {"json_object": True},
        n=1,
        logit_bias={real.engine.intake.tokenizer.encode("}")[0]: 8},
    )
    assert isinstance(json.loads(output.text), dict)


def test_regex(llm):
    texts = {x.text for x in outputs(llm, {"regex": r"\d{2}/[é-ë]+\."})}
    assert len(texts) > 1 and all(re.fullmatch(r"[0-9]{2}/[é-ë]+\.", text) for text in texts)


def test_choice(llm):
    choices = ['a "b"', "ü\n"]
    assert {x.text for x in outputs(llm, {"choice": choices}, n=30, temperature=9)} == set(choices)


def test_stopping_is_put_off_only_while_the_grammar_allows(llm):
    for params in ({"min_tokens": 9}, {"ignore_eos": True}):
        found = outputs(llm, {"regex": "a{1,4}"}, logit_bias={2: 50}, **params)
        assert {(x.text, x.finish_reason) for x in found} == {("aaaa", "stop")}


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "empty"),
        ({"json": "{"}, "not valid JSON"),
        ({"regex": "(a"}, "cannot be enforced"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    ],
)
def test_a_constraint_is_never_dropped(llm, form, cause):
    with pytest.raises(ValueError, match=cause):
        outputs(llm, form)
    assert not llm.engine.has_unfinished_requests()


@pytest.mark.parametrize("keep_stop", [False, True])
def test_a_stop_token_waits_for_the_grammar(llm, keep_stop):
    [dot] = llm.get_tokenizer().encode(".")
    stopping = {"stop_token_ids": [dot], "include_stop_str_in_output": keep_stop}
    for output in outputs(llm, {"json": SCHEMA}, logit_bias={dot: 50}, **stopping):
        assert json.loads(output.text)["tag"] == "...." and output.finish_reason == "stop"
    [output] = outputs(llm, {"regex": r"\.a\.*"}, n=1, logit_bias={dot: 50}, **stopping)
    assert (output.text, output.stop_reason) == (".a." if keep_stop else ".a", dot)
