"""Fields as vLLM's, llama.cpp's and OpenAI's clients send them."""

import json
import re

import jsonschema
import openai
import pytest
from support.checkpoints import REAL, write_model
from support.driving import chosen_logprobs, greedy, random_tokens, run
from support.serving import HI, Server
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from samebits import LLM
from samebits.server.api.encoding import encode, encode_large
from samebits.text.offsets import Offsets, offsets_in

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose tokenizer has a token for each byte, and adds BOS."""
    written = write_model(tmp_path_factory.mktemp("bos"))
    tokenizer = Tokenizer.from_file(str(written / "tokenizer.json"))
    bos = tokenizer.id_to_token(1)
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 1)])
    tokenizer.save(str(written / "tokenizer.json"))
    return written


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--max-logprobs", 30, "--seed", 1) as started:
        yield started


def test_offsets_count_characters_of_the_returned_text(server):
    body = {"echo": True, "logprobs": 0, "structured_outputs": {"choice": ["é!"]}}
    [choice] = server.complete("a寿b", **body).choices
    assert choice.text == "a寿bé!"
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 1, 2, 3, 3, 4, 5]
    tokens = server.json("/tokenize", {"prompt": "a寿b"})["tokens"]
    [choice] = server.complete(tokens, **body).choices
    assert choice.text == "<|im_start|>a寿bé!"
    assert choice.logprobs.text_offset == [0, 12, 13, 13, 13, 14, 15, 15, 16, 17]


@pytest.mark.parametrize(
    ("text", "offsets"), [("I like 寿司 and tea", [9, 13]), ("One two three", [0, 3, 7])]
)
def test_offsets_with_a_real_tokenizer(real, text, offsets):
    tokenizer = real.engine.intake.tokenizer
    decoded = Offsets(tokenizer, [], skip_special=False).of(tokenizer.encode(text))
    assert offsets_in(tokenizer, text, True) == decoded and decoded[-len(offsets) :] == offsets


def test_a_prompt_that_fills_the_context_can_be_scored(server, folder):
    prompt = random_tokens(512)
    [choice] = server.complete(prompt, echo=True, logprobs=0, max_tokens=0).choices
    shorter = run(LLM(folder), prompt[:511], greedy(1, prompt_logprobs=0, logprobs=-1))
    last = shorter.outputs[0].logprobs[0][prompt[511]].logprob
    expected = [None, *chosen_logprobs(shorter.prompt_logprobs, prompt[:511]), last]
    assert choice.logprobs.token_logprobs == expected
    with pytest.raises(openai.BadRequestError, match="one more is needed"):
        server.complete(prompt, max_tokens=1)


def test_chat_shows_its_prompt_at_the_top(server, folder):
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        HI, add_generation_prompt=True, return_dict=False
    )
    body = {"return_token_ids": True, "prompt_logprobs": 0, "max_tokens": 2}
    for response in (server.chat(**body), next(server.chat(stream=True, **body))):
        assert response.prompt_token_ids == expected
        assert [list(x) for x in response.prompt_logprobs[1:]] == [[str(x)] for x in expected[1:]]


@pytest.mark.parametrize("content", ["It is", "It is ", [{"type": "text", "text": "It"}]])
def test_the_last_message_can_be_continued(real, content):
    messages = [*HI, {"role": "assistant", "content": content}]
    plain = [*HI, {"role": "assistant", "content": content if isinstance(content, str) else "It"}]
    expected = AutoTokenizer.from_pretrained(REAL).apply_chat_template(
        plain, continue_final_message=True, tokenize=False
    )
    assert real.chat(messages, greedy(1), continue_final_message=True)[0].prompt == expected


def test_continuing_over_http(server):
    body = {
        "messages": [*HI, {"role": "assistant", "content": "So"}],
        "continue_final_message": True,
    }
    tokens = server.json("/tokenize", body | {"return_token_strs": True})
    assert tokens["token_strs"][-3:] == ["Ċ", "S", "o"]
    assert (
        server.chat(**body, max_tokens=1, return_token_ids=True).prompt_token_ids
        == tokens["tokens"]
    )
    with pytest.raises(openai.BadRequestError, match="needs add_generation_prompt to be false"):
        server.chat(**body, add_generation_prompt=True)


def test_a_refusal_in_the_history_is_text(server):
    def prompt(message):
        return server.json("/tokenize", {"messages": [*HI, {"role": "assistant"} | message, *HI]})

    part = {"content": [{"type": "refusal", "refusal": "No."}]}
    assert prompt(part) == prompt({"content": None, "refusal": "No."}) == prompt({"content": "No."})


def test_tokens_as_ids(server):
    body = {"return_tokens_as_token_ids": True, "return_token_ids": True, "max_tokens": 3}
    [completed] = server.complete("a", logprobs=30, **body).choices
    assert completed.logprobs.tokens == [f"token_id:{x}" for x in completed.token_ids]
    assert len(completed.logprobs.top_logprobs[0]) == 30
    [chatted] = server.chat(logprobs=True, top_logprobs=1, **body).choices
    expected = [f"token_id:{x}" for x in chatted.token_ids]
    assert [x.top_logprobs[0].token for x in chatted.logprobs.content] == expected


@pytest.mark.parametrize(
    "body",
    [
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA), "guided_decoding_backend": "outlines"},
        {"json_schema": SCHEMA},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    ],
    ids=str,
)
def test_other_ways_to_give_a_schema(server, body):
    text = server.chat(max_tokens=200, **body).choices[0].message.content
    jsonschema.validate(json.loads(text), SCHEMA)


def test_a_json_schema_without_a_schema_is_any_object(server):
    def text(form):
        return server.chat(max_tokens=30, response_format=form).choices[0].message.content

    found = text({"type": "json_schema", "json_schema": {"name": "answer"}})
    assert found.startswith("{") and found == text({"type": "json_object"})


@pytest.mark.parametrize(
    "body",
    [
        {"guided_regex": "yes|no"},
        {"guided_choice": ["yes", "no"]},
        {"guided_grammar": 'root ::= "yes" | "no"'},
        {"grammar": 'root ::= "yes" | "no"'},
        {"structured_outputs": {"grammar": 'start: "yes" | "no"'}},
    ],
    ids=str,
)
def test_other_ways_to_give_a_choice(server, body):
    assert re.fullmatch("yes|no", server.complete("a", **body).choices[0].text)


def test_numbers_may_be_written_loosely(server):
    clean = {"max_tokens": 4, "temperature": 0.5, "seed": 3, "echo": True, "n": 2}
    loose = {"max_tokens": 4.0, "temperature": "0.5", "seed": "3", "echo": "True", "n": "2.0"}
    assert server.complete("4", **loose).choices == server.complete("4", **clean).choices


def test_the_engines_seed_is_the_librarys(server, folder):
    seeds = [choice.seed for choice in server.complete(["seeded", "seeded"], max_tokens=1).choices]
    assert seeds == [x.seed for x in LLM(folder, seed=1).generate(["seeded"] * 2, greedy(1))]


def test_one_model_by_its_name(server):
    assert server.client.models.retrieve("m") == server.client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="'org/other' does not exist"):
        server.client.models.retrieve("org/other")


def test_a_large_response_is_the_same_json():
    choices = [{"index": i, "x": {"y": list(range(700)), "z": []}, "é": {}} for i in range(3)]
    assert encode_large({"choices": choices}) == encode({"choices": choices})
