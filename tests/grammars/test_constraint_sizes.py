"""Large constraints work to the end of an answer, and those past a limit are refused by name."""

import json
from pathlib import Path

import jsonschema
import llguidance
import pytest
from huggingface_hub import hf_hub_download
from support.checkpoints import REAL
from support.driving import run
from support.walking import accepts, functions_for, grammar_for, matcher_for

from samebits import SamplingParams, StructuredOutputsParams


@pytest.fixture(scope="module")
def vocabulary():
    """A real one, since the work of a mask grows with it."""
    return llguidance.LLTokenizer(Path(hf_hub_download(REAL, "tokenizer.json")).read_text())


def labels(count):
    return [f"label {i * 7919}" for i in range(count)]


def wide(count, required):
    kinds = [{"type": "boolean"}, {"type": "string"}, {"type": "integer"}]
    properties = {name: kinds[i % 3] for i, name in enumerate(labels(count))}
    return {"type": "object", "properties": properties, "required": list(properties) * required}


def filled(count, stride=1):
    values = [(name, [True, "a b", 12][i % 3]) for i, name in enumerate(labels(count))]
    return json.dumps(dict(values[:3] + values[3::stride]))


def chain(count, link=lambda inner: {"type": "array", "items": inner}):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)}
    return {"$defs": links | {f"d{count}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def nest(count):
    return {"type": "array", "items": nest(count - 1)} if count else {"type": "null"}


LARGE = {
    "choices": lambda: ({"choice": labels(20_000)}, labels(20_000)[-1]),
    "enum": lambda: ({"json": {"enum": labels(20_000)}}, '"label 7919"'),
    "required": lambda: ({"json": wide(1_000, True)}, filled(1_000)),
    "optional": lambda: ({"json": wide(1_000, False)}, filled(1_000, 200)),
    "most optional": lambda: ({"json": wide(2_000, False)}, filled(2_000, 1_000)),
    "restated": lambda: ({"json": wide(1_000, False) | {"propertyNames": True}}, filled(4)),
    "chain": lambda: ({"json": chain(120)}, "[" * 120 + "null" + "]" * 120),
    "nest": lambda: ({"json": nest(110) | {"uniqueItems": False}}, "[" * 110 + "]" * 110),
    "regex": lambda: ({"regex": "|".join(labels(10_000))}, "label 7919"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
def test_every_mask_of_a_large_constraint_is_computed(name, vocabulary):
    form, answer = LARGE[name]()
    matcher = matcher_for(grammar_for(**form), vocabulary)
    for token in vocabulary.tokenize_str(answer):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    assert matcher.is_accepting()


def test_a_model_picks_one_of_ten_thousand_choices(llm):
    form = StructuredOutputsParams(choice=labels(10_000))
    outputs = run(llm, "hi", SamplingParams(n=4, seed=0, max_tokens=20, structured_outputs=form))
    assert {x.finish_reason for x in outputs.outputs} == {"stop"}
    assert set(form.choice) > {x.text for x in outputs.outputs}


def test_a_model_fills_an_object_of_a_thousand_optional_properties(llm):
    properties = {name: {"type": "boolean"} for name in labels(1_000)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    form = StructuredOutputsParams(json=schema)
    params = SamplingParams(n=4, noise_key=0, max_tokens=400, structured_outputs=form)
    answers = [json.loads(x.text) for x in run(llm, "hi", params).outputs]
    assert any(answers) and all(map(jsonschema.Draft202012Validator(schema).is_valid, answers))


def test_each_of_many_tools_keeps_its_own_schema():
    schemas = {f"f{i}": {"properties": {"a": {"const": i}}} for i in range(512)}
    grammar = grammar_for(functions_for(schemas))
    text = '<tool_call>\n{"name": "f511", "arguments": { "a": %d}}\n</tool_call>'
    assert accepts(grammar, text % 511) and not accepts(grammar, text % 255)


def backwards(count):
    """A chain whose links are first reached from its far end."""
    starts = [{"$ref": f"#/$defs/d{i}"} for i in reversed(range(count))]
    return {"$defs": chain(count)["$defs"], "anyOf": starts}


TOO_LARGE = {
    "chain": (lambda: {"json": chain(1_250)}, "deeper than the limit of 256"),
    "bare chain": (lambda: {"json": chain(1_250, lambda x: x)}, "deeper than the limit of 256"),
    "backwards": (lambda: {"json": backwards(1_250)}, "deeper than the limit of 256"),
    "tool": (lambda: {"functions": functions_for({"f": chain(1_250)})}, "'f', with each"),
    "loop": (lambda: {"json": {"$ref": "#"}}, "leads back to itself"),
    "nest": (lambda: {"json": nest(500)}, "nested deeper than the limit of 120"),
    "repetitions": (lambda: {"regex": "a?" * 40_000}, "40,000 repetition operators"),
    "more repetitions": (lambda: {"regex": "a?" * 120_000}, "120,000 repetition operators"),
    "pattern": (lambda: {"json": {"pattern": "a?" * 40_000}}, '"pattern" at # .* repetition'),
    "key pattern": (lambda: {"json": {"patternProperties": {"a*" * 3_000: {}}}}, "repetition"),
    "regex": (lambda: {"regex": "a" * 300_000}, "300,000 characters"),
    "grammar": (lambda: {"grammar": "a" * 300_000}, "300,000 characters"),
    "choices": (lambda: {"choice": labels(20_001)}, "20,001 strings; the limit is 20,000"),
    "long choices": (lambda: {"choice": ["a" * 3_000_000]}, "3,000,000 characters"),
    "enum": (lambda: {"json": {"enum": labels(20_001)}}, "20,001 values"),
    "required": (lambda: {"json": wide(5_001, True)}, "5,001 names"),
    "optional": (lambda: {"json": wide(5_000, False)}, "5,000 optional names"),
    "text": (lambda: {"json": {"const": "a" * 3_000_000}}, "characters of JSON schema"),
    "tools": (lambda: {"functions": functions_for(dict.fromkeys(labels(513)))}, "513 functions"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_past_a_limit_llguidance_is_never_asked(name, monkeypatch):
    constraint, cause = TOO_LARGE[name]
    monkeypatch.delattr(llguidance, "LLMatcher")
    with pytest.raises(ValueError, match=cause):
        grammar_for(**constraint())
