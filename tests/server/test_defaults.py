"""A server's defaults for clients that cannot be changed."""

import json

import anthropic
import pytest
from support.agents import user
from support.checkpoints import write_parrot
from support.driving import greedy
from support.pooling import MINILM
from support.serving import Server

from samebits import LLM, PoolingParams

THINK, THINK_END = 3, 4
SCRIPTS = [["@think", THINK, "A", "B", "A"], [THINK_END, "Done"], ["@plain", "Hello"]]
TEMPLATE = "{{ '@plain' if enable_thinking is false else '@think' }}{# <think> #}"
OVERRIDES = {"temperature": 0, "thinking_token_budget": 3, "max_new_tokens": 9}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    written = write_parrot(tmp_path_factory.mktemp("model"), SCRIPTS)
    (written / "chat_template.jinja").write_text(TEMPLATE)
    return written


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--default-chat-template-kwargs", '{"enable_thinking": false}']
    flags += ["--override-generation-config", json.dumps(OVERRIDES), "--enable-force-include-usage"]
    with Server(folder, *flags) as started:
        yield started


def reply(server, **body):
    return server.json("/v1/chat/completions", {"messages": user("a")} | body)["choices"][0]


def test_defaults_hold_until_a_request_says_otherwise(server):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    assert reply(server)["message"]["content"] == "Hello"
    assert reply(server, **thinking)["message"]["reasoning"] == "ABA"
    assert reply(server, reasoning_effort="high")["message"]["reasoning"] == "ABA"
    assert reply(server, thinking_token_budget=1, **thinking)["message"]["reasoning"] == "A"
    unbounded = reply(server, thinking_token_budget=-1, max_tokens=500, **thinking)
    assert (unbounded["message"]["reasoning"], unbounded["finish_reason"]) == ("AB" * 4, "length")


def test_anthropics_budget_is_enforced(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="made-up")
    thinking = {"type": "enabled", "budget_tokens": 2}
    message = client.messages.create(model="m", max_tokens=9, messages=user("a"), thinking=thinking)
    assert (message.content[0].thinking, message.content[1].text) == ("AB", "Done")


def test_usage_is_forced_into_a_stream(server):
    chunks = list(server.chat(stream=True))
    assert all(chunk.usage for chunk in chunks)
    assert chunks[-1].usage.total_tokens == server.chat().usage.total_tokens


def test_defaults_that_change_answers_change_the_fingerprint(folder):
    options = [
        {},
        {"default_chat_template_kwargs": {"enable_thinking": False}},
        {"override_generation_config": {"temperature": 0.5}},
    ]
    models = [LLM(folder, **x) for x in options]
    assert len({llm.fingerprint for llm in models}) == 3
    assert models[1].chat(user("a"), greedy(1))[0].outputs[0].text == "Hello"
    with pytest.raises(ValueError, match=r"override_generation_config.*'temprature'"):
        LLM(folder, override_generation_config={"temprature": 1})


def test_an_embedder_truncates_if_it_is_told_to():
    text = "word " * 600
    with LLM(MINILM) as plain, LLM(MINILM, pooler_config={"truncate_prompt_tokens": 16}) as cutting:
        expected = plain.embed(text, PoolingParams(truncate_prompt_tokens=16))[0]
        [found] = cutting.embed(text)
    assert len(found.prompt_token_ids) == 16 and found.outputs == expected.outputs
