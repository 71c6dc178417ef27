"""JSON schemas as generators write them: each works, or is refused by keyword and path."""

import collections
import datetime
import decimal
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field
from support.driving import run
from support.walking import accepts, functions_for, grammar_for, matcher_for, random_answers

from samebits import SamplingParams, StructuredOutputsParams
from samebits.chat.tools import strict_names
from samebits.grammars.rules import Grammar

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def keyed(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Circle(BaseModel):
    kind: Literal["circle"] = "circle"
    filled: Literal[True] = True


class Ring(BaseModel):
    kind: Literal["circle"] = "circle"
    filled: Literal[False] = False


class Group(BaseModel):
    kind: Literal["group"] = "group"
    parts: list["Shape"] = Field([], max_length=2)
    parent: "Group | None" = Field(None, deprecated=True)


Round = Annotated[Circle | Ring, Field(discriminator="filled")]
Shape = Annotated[Round | Group, Field(discriminator="kind")]
Group.model_rebuild()

PYDANTIC = [
    (pathlib.Path, "a/b"),
    (pydantic.UUID4, "0f8fad5b-d9cb-469f-a165-70867728950e"),
    (pydantic.SecretStr, "x"),
    (pydantic.IPvAnyAddress, "::1"),
    (bytes, "x"),
    (decimal.Decimal, "1.5"),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], -(10**18)),
    (Annotated[float, Field(ge=0, le=1e308)], 2.5),
    (Annotated[set[int], Field(max_length=1)], [1]),
    (dict[Colour, bool], {"blue": True}),
    (dict[uuid.UUID, bool], {"0f8fad5b-d9cb-469f-a165-70867728950e": True}),
    (dict[pathlib.Path, bool], {"a/b": True}),
    (dict[Annotated[str, Field(max_length=2)], bool], {"ab": True}),
    (collections.OrderedDict[str, tuple[int, Colour]], {"a": [1, "red"]}),
    (Shape, {"kind": "group", "parts": [{"kind": "circle", "filled": False}]}),
]


@pytest.mark.parametrize(("kind", "example"), PYDANTIC, ids=lambda x: str(x)[:30])
def test_pydantic_reads_every_answer_to_its_schema(kind, example):
    model = pydantic.create_model("Answer", value=(kind, ...))
    grammar = grammar_for(json=(schema := model.model_json_schema()))
    assert accepts(grammar, json.dumps({"value": example}))
    for answer in random_answers(grammar):
        jsonschema.validate(json.loads(answer), schema)
        if kind is not decimal.Decimal:  # its schema may allow any string
            model.model_validate_json(answer)


def test_dates_as_keys():
    grammar = grammar_for(json=keyed({"format": "date"}))
    keys = [key for answer in random_answers(grammar, 40) for key in json.loads(answer)]
    assert len({datetime.date.fromisoformat(key).month for key in keys}) > 6


EMAIL = r"^(?!\.)(?!.*\.\.)[a-c.]{0,4}[a-c]@[a-c]\.org$"
WORKING = {  # a schema, a value that it allows, and one that it does not
    "record": (keyed(STRING), {"a": 1, "b": 2}, {"a": "1"}),
    "listed keys": (keyed(STRING | {"enum": ["a", "b"]}), {"b": 1}, {"c": 1}),
    "matching keys": (keyed(STRING | {"pattern": "^x_"}), {"x_a": 1}, {"a": 1}),
    "keys that are not empty": (keyed(STRING | {"minLength": 1}), {"a": 1}, {"": 1}),
    "repeats": ({"type": "array", "items": INTEGER, "uniqueItems": False}, [1, 1], [""]),
    "a keyword of another type": (INTEGER | {"uniqueItems": True, "format": "int32"}, 1, []),
    "idle conditions": (record(a=INTEGER) | {"if": STRING, "dependentRequired": {}}, {"a": 1}, {}),
    "never": ({"anyOf": [{"not": {}}, INTEGER]}, 1, ""),
    "a named pattern": (STRING | {"format": "cuid2", "pattern": "^[a-z]+$"}, "ab", "A"),
    "a format against a pattern": (
        STRING | {"format": "time", "pattern": r"^1\d:00$"},
        "12:00",
        "",
    ),
    "needless escapes": (STRING | {"pattern": "^\\<\\é[a[]$"}, "<é[", "<e["),
    "email": (STRING | {"format": "email", "pattern": EMAIL}, "a.b@c.org", "a..b@c.org"),
    "decimal": (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}, "-.5", "-."),
    "unevaluated": (
        {"type": "object", "properties": {"a": INTEGER}, "unevaluatedProperties": False},
        {"a": 1},
        {"b": 1},
    ),
    "numbered variants": (
        {"oneOf": [record(v={"const": 1}), record(v={"const": 2})]},
        {"v": 2},
        {"v": 3},
    ),
    "closed variants": ({"oneOf": [record(a=INTEGER), record(b=INTEGER)]}, {"b": 1}, {}),
}


@pytest.mark.parametrize("name", WORKING)
def test_what_the_grammar_engine_lacks_is_said_another_way(name):
    inner, good, bad = WORKING[name]
    grammar = grammar_for(json=(schema := record(value=inner)))
    assert accepts(grammar, json.dumps({"value": good}, ensure_ascii=False))
    assert not accepts(grammar, json.dumps({"value": bad}))
    for answer in random_answers(grammar):
        jsonschema.validate(json.loads(answer), schema)


def test_any_character_as_javascript_writes_it():
    grammar = grammar_for(json=STRING | {"pattern": "^[^]{2}$"})
    assert {len(json.loads(answer)) for answer in random_answers(grammar)} == {2}


@pytest.mark.parametrize(
    ("reference", "extra"),
    [
        ("#/properties/a~1b%20c", {}),
        ("#/properties/a~1b c", {}),
        ("#flag", {"$anchor": "flag"}),
        ("flag.json", {"$id": "flag.json"}),
    ],
)
def test_references(reference, extra):
    properties = {"a/b c": {"type": "boolean"} | extra, "d": {"$ref": reference}}
    grammar = grammar_for(json=record(**properties) | {"propertyNames": STRING})
    assert {json.loads(answer)["d"] for answer in random_answers(grammar)} == {False, True}


def test_a_model_follows_a_schema_with_records_paths_and_ids(llm):
    schema = record(
        scores=keyed(STRING) | {"additionalProperties": False},
        flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 3, "uniqueItems": False},
        path=STRING | {"format": "path", "maxLength": 3},
        id=STRING | {"format": "uuid4"},
    )
    form = StructuredOutputsParams(json=schema)
    params = SamplingParams(n=4, seed=0, max_tokens=400, structured_outputs=form)
    for output in run(llm, "hi", params).outputs:
        jsonschema.validate(answer := json.loads(output.text), schema)
        assert uuid.UUID(answer["id"]).version == 4


def test_an_unknown_format_is_reported_and_no_obstacle():
    grammar = grammar_for(json=record(where=STRING | {"format": "path"}))
    [line] = grammar.unenforced
    assert line.startswith('"format" at #/properties/where') and accepts(grammar, '{"where": "?"}')


def test_a_schema_has_the_masks_that_llguidance_gives_it():
    schema = record(
        b={"anyOf": [{"$ref": "#/properties/a"}, {"type": "null"}], "title": "B"},
        a={"type": "array", "items": STRING | {"maxLength": 2}, "maxItems": 2},
    )
    options = {"x-guidance": {"whitespace_pattern": r"[ \t\r\n]{1,24}"}}
    plain = Grammar(f"start: %json {json.dumps(schema | options)}")
    assert grammar_for(json=schema) == plain
    restated = grammar_for(json=schema | {"propertyNames": STRING})
    for answer in random_answers(plain):
        ours, theirs = matcher_for(restated), matcher_for(plain)
        for byte in answer.encode():
            assert ours.compute_bitmask() == theirs.compute_bitmask()
            assert ours.consume_token(byte) and theirs.consume_token(byte)


LOOSE = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
BEYOND = [  # a keyword, a schema with it, a value that the rest allows, and one that it does not
    ("uniqueItems", {"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 1], [""]),
    ("pattern", STRING | {"pattern": r"^(?=.*\d)", "maxLength": 2}, "ab", "abc"),
    ("pattern", STRING | {"pattern": r"(a)\1"}, "b", 1),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1, ""),
    ("oneOf", LOOSE | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {}),
    ("oneOf", {"oneOf": [record(v={"const": 1}), record(v={"enum": [1.0, 2]})]}, {"v": 1}, {}),
    ("not", STRING | {"not": {"const": "a"}}, "a", 1),
    ("if", INTEGER | {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 7, ""),
    ("contains", {"type": "array", "contains": INTEGER}, [], 1),
    ("dependentRequired", LOOSE | {"dependentRequired": {"a": ["b"]}}, {"a": 1}, {"a": ""}),
    ("minProperties", LOOSE | {"minProperties": 2}, {}, {"a": ""}),
    ("propertyNames", keyed({"pattern": "^a", "maxLength": 2}), {"b": 1}, {"b": ""}),
    (
        "patternProperties",
        record() | {"patternProperties": {"^a": INTEGER, "b$": STRING}},
        {"a": 1},
        1,
    ),
    ("minimum", INTEGER | {"maximum": 5, "minimum": 1e30}, 1, 6),
    ("maxLength", STRING | {"minLength": 2, "maxLength": 1}, "ab", "a"),
    ("type", {"type": "int", "enum": [1]}, 1, 2),
    ("required", LOOSE | {"required": True}, {}, 1),
    ("allOf", keyed(STRING) | {"allOf": 1}, {}, ""),
    ("items", {"type": "array", "items": "string"}, [1], 1),
    ("$ref", INTEGER | {"$ref": "#/$defs/missing"}, 1, ""),
    ("$ref", INTEGER | {"$ref": "other.json"}, 1, ""),
]
each_beyond = pytest.mark.parametrize(("keyword", "inner", "good", "bad"), BEYOND)


def test_a_maximum_that_the_listed_keys_cannot_exceed_is_accepted():
    schema = keyed({"enum": ["a", "b"]})
    grammar = grammar_for(json=schema | {"maxProperties": 2})
    assert accepts(grammar, '{"a": 1, "b": 2}') and not accepts(grammar, '{"c": 1}')
    with pytest.raises(ValueError, match="maxProperties"):
        grammar_for(json=keyed({"enum": ["a", "b", "c"]}) | {"maxProperties": 2})


@each_beyond
def test_a_refusal_names_the_keyword_and_its_path(keyword, inner, good, bad):
    schema = record(fine=STRING, value=inner)
    for name, constraint in {
        "the schema": {"json": schema},
        "the schema of 'f'": {"functions": functions_for({"g": record(), "f": schema}, ["f"])},
    }.items():
        with pytest.raises(ValueError) as caught:
            grammar_for(**constraint)
        start, _, reason = str(caught.value).partition(" cannot be enforced: ")
        assert start == f'"{keyword}" at #/properties/value in {name}'
        assert not set(reason) & set('%{"\n')


@each_beyond
def test_a_tool_that_is_not_strict_keeps_what_can_be_enforced(keyword, inner, good, bad):
    schemas = {"g": record(), "f": record(value=inner)}
    grammar = grammar_for(functions_for(schemas, strict=["g"]))
    [line] = grammar.unenforced
    assert line.startswith(f"\"{keyword}\" at #/properties/value in the schema of 'f'")
    assert accepts(grammar, call("f", {"value": good})) and accepts(grammar, call("g", {}))
    assert not accepts(grammar, call("f", {"value": bad})) and not accepts(grammar, call("f", {}))


def test_only_the_reference_that_fails_is_dropped():
    here = {"$ref": "#/$defs/link"}
    link = {"type": "object", "properties": {"a": here, "b": here | {"required": ["a"]}}}
    grammar = grammar_for(functions_for({"f": {"$defs": {"link": link}} | here}))
    [line] = grammar.unenforced
    assert line.startswith('"$ref" at #/$defs/link/properties/b') and "recursive" in line
    assert accepts(grammar, call("f", {"a": {"a": {}}}))
    assert not accepts(grammar, call("f", {"a": {"a": 1}}))


def test_a_refusal_is_short_and_printable():
    schema = record(**{f"\ud800{i}": {"uniqueItems": True} for i in range(50)})
    with pytest.raises(ValueError, match=r"and \d+ more$") as caught:
        grammar_for(json=schema)
    assert len(str(caught.value).encode()) < 1000


def test_strict_must_be_a_flag():
    with pytest.raises(ValueError, match="strict of f must be true or false"):
        strict_names([{"function": {"name": "f", "strict": "yes"}}])
