"""Grammars in GBNF and Lark, each against a regex or a parser that says the same."""

import ast
import re

import pytest
from support.driving import run
from support.walking import accepts, functions_for, grammar_for, random_answers

from samebits import SamplingParams, StructuredOutputsParams

SUMS = {
    "gbnf": 'root ::= term ("+" term)?\nterm ::= [1-9] | "(" root ")"',
    "lark": '?start: term ("+" term)?  // a sum }\nterm: /[1-9]/ | "(" start ")"',
}


@pytest.mark.parametrize("notation", SUMS)
def test_a_model_follows_a_grammar(llm, notation):
    form = StructuredOutputsParams(grammar=SUMS[notation])
    params = SamplingParams(n=12, seed=0, max_tokens=200, temperature=9, structured_outputs=form)
    texts = [output.text for output in run(llm, "hi", params).outputs]
    assert any("+" in text for text in texts)
    for text in texts:
        assert re.fullmatch(r"[1-9+()]+", text) and ast.parse(text, mode="eval")


@pytest.mark.parametrize(
    ("grammar", "regex", "example"),
    [
        ('root ::= word end\nword ::= [a-c]+\nend ::= "c"', "[a-c]+c", "acc"),
        ('\n  root ::= "a" # or "b\n    | "b"\n\n    | "#|"\n', r"a|b|#\|", "#|"),
        ('root ::= start "-" start\nstart ::= [0-9]{2}', r"\d\d-\d\d", "09-17"),
        (r'root ::= "\u00e9a" [\u0041-\u0043] "\U0001F600"', "éa[A-C]😀", "éaB😀"),
        (r'root ::= [a\-c\]] "\"\\\'\n"', r"""[-ac\]]"\\'\n""", "-\"\\'\n"),
        ('root ::= "." . "root"', r"(?s)\..root", ".\nroot"),
        ('root ::= "a"*', "a*", ""),
        ('start: INT ("," INT)?\n%import common.INT', r"\d+(,\d+)?", "1,23"),
    ],
)
def test_a_grammar_means_what_it_says(grammar, regex, example):
    written = grammar_for(grammar=grammar)
    assert accepts(written, example)
    assert all(re.fullmatch(regex, answer) for answer in random_answers(written, 30))


@pytest.mark.parametrize("notation", SUMS)
def test_a_grammar_is_the_alternative_to_calls(notation):
    grammar = SUMS[notation].replace("term", "call")  # a name that the calls' rules have too
    written = grammar_for(functions_for({"f": None}, required=False), grammar=grammar)
    assert accepts(written, "(1+2)+3") and not accepts(written, "1+")
    assert accepts(written, '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>')


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"grammar": "root ::= missing"}, "Rule 'missing' not found"),
        ({"grammar": 'other ::= "a"'}, "Rule 'root' not found"),
        ({"grammar": 'root ::= a\n  | a\na ::= "a"{x}'}, "Expected integer at line 3$"),
        ({"grammar": "root ::= " + "(" * 5_000}, "nested too deeply"),
        ({"grammar": "start: missing"}, 'unknown name: "missing"'),
        ({"grammar": 'other: "a"'}, "no start rule"),
        ({"grammar": "start[temperature=0.5]: /a/"}, "cannot set a temperature"),
        ({"grammar": '{"type": "object"}'}, "must be GBNF or Lark"),
        ({"regex": "(a"}, "regex cannot be enforced: unclosed group$"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "a\\"}, "lone backslash"),
    ],
)
def test_a_fault_is_named(form, cause):
    with pytest.raises(ValueError, match=cause):
        grammar_for(**form)
