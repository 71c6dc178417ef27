"""A stop string ends a constrained answer only where the text that it leaves is complete."""

import json
import re

import pytest
from support.checkpoints import write_parrot
from support.driving import answer, greedy, run

from samebits import LLM, StructuredOutputsParams

LIST = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3}


def constrained(stop, form, **fields):
    form = StructuredOutputsParams(**form)
    return greedy(60, stop=stop, structured_outputs=form, ignore_eos=False, **fields)


@pytest.mark.parametrize("stop", [",", "e", "]"])
def test_json_stays_whole(llm, stop):
    [choice] = run(llm, "a", constrained(stop, {"json": LIST})).outputs
    assert stop in choice.text and len(json.loads(choice.text)) == 3
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    [chat] = llm.chat([{"role": "user", "content": "a"}], constrained(stop, {"json": LIST}))
    assert chat.outputs[0].message["content"] == chat.outputs[0].text


def test_a_stop_that_leaves_a_match_still_acts(llm):
    form = {"regex": "[ab]{3}(ab){1,20}"}
    never_ends = {"logit_bias": {2: -100}}
    [whole] = run(llm, "a", constrained(None, form, **never_ends)).outputs
    [choice] = run(llm, "a", constrained("a", form, **never_ends)).outputs
    assert len(whole.text) > 5 and (choice.text, choice.stop_reason) == (whole.text[:5], "a")


@pytest.mark.parametrize(
    ("stop", "kept", "text"),
    [("ba", False, "ababac"), ("ac", False, "abab"), ("bab", True, "abab")],
)
def test_a_cut_within_a_token_is_judged_by_its_own_text(tmp_path, stop, kept, text):
    llm, pattern = LLM(write_parrot(tmp_path, [["@go", "ababac"]])), "(ab)+(ac)?"
    params = constrained(stop, {"regex": pattern}, include_stop_str_in_output=kept)
    output = run(llm, "@go", params)
    assert output.outputs[0].text == text and re.fullmatch(pattern, text)
    assert answer(output) == answer(run(LLM(tmp_path, max_num_batched_tokens=1), "@go", params))
