"""Web pages, proxies, and what the server says of itself."""

import json

import anthropic
import pytest
from support.serving import HI, Server

import samebits

ASKED = {"prompt": "a", "max_tokens": 8}
ROUTES = {
    "completions": {"prompt": "a" * 600},
    "chat/completions": {"messages": [{"role": "user", "content": "a" * 600}]},
    "responses": {"input": "a" * 600},
    "messages": {"messages": [{"role": "user", "content": "a" * 600}], "max_tokens": 1},
}


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--allowed-hosts", "Llm.Example", "--allowed-origins", "https://app.example"]
    flags += ["--root-path", "/llm", "--enable-updates", "--seed", 0]
    with Server(tiny, *flags, "--trust-request-chat-template") as started:
        yield started


def test_a_web_page_can_neither_pause_the_server_nor_read_it(server):
    page = {"Origin": "https://evil.example", "Content-Type": "text/plain"}
    for path in ("/pause", "/sleep?level=2"):
        status, _, text = server.fetch(path, b"", **page)
        assert status == 403 and "--allowed-origins" in text
    assert server.json("/is_paused") == {"is_paused": False}
    for host in ("evil.example", f"localhost.evil.example:{server.port}", "[bad"):
        status, _, text = server.fetch("/v1/completions", ASKED, Host=host, Origin=f"http://{host}")
        assert status == 403 and "--allowed-hosts" in text


def test_local_and_named_hosts_and_origins_are_served(server):
    allowed = [{"Host": x} for x in ("localhost:1", "[::1]:8000", "127.0.0.2", "llm.example:443")]
    for headers in (*allowed, {"Origin": "https://app.example"}, {"Origin": server.url}):
        assert server.fetch("/v1/completions", ASKED, **headers)[0] == 200


@pytest.mark.full
def test_a_key_makes_names_needless(tiny):
    with Server(tiny, "--api-key", "made-up") as keyed:
        headers = {"Host": "any.example", "Origin": "app://.", "Authorization": "Bearer made-up"}
        assert keyed.fetch("/v1/completions", ASKED, **headers)[0] == 200
        body = {"messages": HI, "chat_template": "{{ 1 }}"}
        assert "--trust-request-chat-template" in keyed.fetch("/tokenize", body, **headers)[2]


def test_a_prefix_is_never_lost_and_the_docs_load_nothing(server):
    for path in ("/llm/v1/completions", "/v1/completions/", "/llm/v1/completions/"):
        assert server.fetch(path, ASKED)[0] == 200
    assert server.json("/openapi.json")["servers"] == [{"url": "/llm"}]
    page = server.fetch("/docs", **{"X-Forwarded-Prefix": '/a"b'})[2]
    assert 'href="/a&quot;b/openapi.json"' in page and "POST /v1/messages" in page
    assert "<script" not in page and "http" not in page
    assert server.fetch("/health", method="HEAD")[0] == 200


def test_models_and_the_version_as_clients_read_them(server):
    [model] = anthropic.Anthropic(base_url=server.url, api_key="none").models.list()
    anthropic.types.ModelInfo.model_validate(model.to_dict())
    assert (model.display_name, model.max_input_tokens) == ("m", 512)
    assert {"chat", "embed", "rerank"} <= set(model.tasks) and model.input_modalities == ["text"]
    assert server.json("/version") == {"version": "0.35.0", "samebits": samebits.__version__}


@pytest.mark.parametrize("route", ROUTES)
def test_an_overflow_has_the_words_that_clients_look_for(server, route):
    error = json.loads(server.fetch(f"/v1/{route}", ROUTES[route])[2])["error"]
    assert error["message"].startswith("prompt is too long: This model's maximum context length is")
    assert error.get("code") == (None if route == "messages" else "context_length_exceeded")


def test_a_requests_seed_wins_then_the_headers_then_the_engines(server):
    def noise(body, **headers):
        reply = json.loads(
            server.fetch("/v1/responses", {"input": "a", "max_output_tokens": 8} | body, **headers)[
                2
            ]
        )
        return reply["seed"], reply["noise_key"], reply["output"]

    header = {"X-Samebits-Seed": "7"}
    assert noise({}, **header) == noise({}, **header) == noise({"seed": 7})
    assert noise({"seed": 8}, **header) == noise({"seed": 8}) and noise({}) != noise({})
    assert noise({"noise_key": noise({"seed": 7})[1]})[1:] == noise({"seed": 7})[1:]
    status, _, text = server.fetch("/v1/completions", ASKED, **{"X-Samebits-Seed": "seven"})
    assert status == 400 and "X-Samebits-Seed must be an integer" in text


@pytest.mark.parametrize("noun", ["prompts", "inputs"])
def test_too_many_prompts_are_refused_before_any_is_read(server, noun):
    path, field = {"prompts": ("completions", "prompt"), "inputs": ("embeddings", "input")}[noun]
    status, _, text = server.fetch(f"/v1/{path}", {field: ["a"] * 10**6})
    assert status == 400 and f"the number of {noun}" in text


def test_what_trls_client_asks_for(server, llm):
    from trl.generation.vllm_client import VLLMClient

    client = VLLMClient.__new__(VLLMClient)
    client.base_url, client.model, client.session = (
        server.url,
        "m",
        pytest.importorskip("requests").Session(),
    )
    chat = client.chat([HI], max_tokens=1, chat_template="{{ messages[0].content }}!")
    assert chat["prompt_ids"] == [llm.get_tokenizer().encode("hi!")]
    scores = client.get_sequence_logprobs([[5, 6, 7]], [1])
    assert [len(own) for own in scores["logprobs"][0]] == [100, 100]
