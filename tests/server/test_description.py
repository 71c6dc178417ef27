"""The routes that describe the server, and its OpenAPI document."""

import json

import jsonschema
import pytest
from support.serving import HI, small_ouro_server

import samebits


@pytest.fixture(scope="module")
def server():
    with small_ouro_server() as started:
        yield started


def test_small_routes(server):
    assert [x.id for x in server.client.models.list()] == ["m"]
    assert server.json("/version") == {"version": "0.35.0", "samebits": samebits.__version__}
    assert server.fetch("/health")[0] == server.fetch("/docs")[0] == 200
    assert "/v1/chat/completions" in server.json("/openapi.json")["paths"]
    assert server.json("/tokenizer_info")["eos_token"] == "<|im_end|>"
    tokens = server.json("/tokenize", {"prompt": "ďa"})["tokens"]
    assert len(tokens) == 3 and server.json("/detokenize", {"tokens": tokens}) == {"prompt": "ďa"}
    counted = server.json("/tokenize", {"messages": HI})["count"]
    assert counted == server.chat(max_tokens=1).usage.prompt_tokens


def test_the_openapi_spec_describes_what_is_sent(server):
    spec = server.json("/openapi.json")
    replies = spec["paths"]["/v1/completions"]["post"]["responses"]
    assert set(replies) == {"200", "default"} and "text/event-stream" in replies["200"]["content"]
    schema = replies["default"]["content"]["application/json"]["schema"]
    error = json.loads(server.fetch("/v1/completions", {})[2])
    jsonschema.validate(error, schema | {"components": spec["components"]})
    for path in ("/health", "/metrics", "/version"):
        sent = server.fetch(path)[1].get("Content-Type", "").split(";")[0]
        assert "".join(spec["paths"][path]["get"]["responses"]["200"].get("content", "")) == sent
