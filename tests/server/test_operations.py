"""Disconnects, overload, keys and the ways in which a server ends."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.checkpoints import write_model
from support.commands import samebits
from support.driving import random_tokens
from support.serving import Server, is_running, wait_for

LENGTH = 200_000
# Left alone, it would run for minutes.
ENDLESS = {"prompt": [5], "max_tokens": LENGTH, "ignore_eos": True}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=LENGTH)


@pytest.fixture(scope="module")
def server(roomy):
    flags = ["--max-num-seqs", 2, "--max-num-queued-reqs", 3, "--scheduling-policy", "priority"]
    with Server(roomy, *flags) as started:
        yield started
        assert "Traceback" not in started.log


def occupy(server, **body):
    connection = server.send("/v1/completions", ENDLESS | {"n": 2} | body)
    wait_for(lambda: server.metric("num_requests_running") == 2)
    return connection


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_aborts_in_every_phase(server, stream):
    finished, prefilled = map(server.metric, ("request_success_total", "prompt_tokens_total"))
    with server.send("/v1/completions", {"prompt": [6] * (LENGTH - 1), "stream": stream}):
        wait_for(lambda: server.metric("num_requests_running") == 1)
    server.wait_until_idle()
    assert server.metric("prompt_tokens_total") == prefilled

    with occupy(server, stream=stream):
        with server.send("/v1/completions", ENDLESS | {"stream": stream}):
            wait_for(lambda: server.metric("num_requests_waiting") == 1)
        wait_for(lambda: server.metric("num_requests_waiting") == 0)
        assert server.metric("num_requests_running") == 2
    server.wait_until_idle()
    assert server.metric("request_success_total") == finished


@pytest.mark.full
def test_swapped_caches_are_counted(roomy):
    flags = ["--max-num-seqs", 2, "--scheduling-policy", "priority", "--preemption-mode", "swap"]
    with Server(roomy, *flags) as server:
        with occupy(server, priority=5), server.send("/v1/completions", ENDLESS):
            block_bytes = 16 * 2 * 2 * 2 * 24 * 2
            assert wait_for(lambda: server.metric("swap_bytes")) % block_bytes == 0
        server.wait_until_idle()


def test_overload_is_a_503_and_passes(server):
    with occupy(server), server.send("/v1/completions", ENDLESS | {"prompt": [[5], [6]]}):
        wait_for(lambda: server.metric("num_requests_waiting") == 2)
        status, headers, _ = server.fetch("/v1/completions", {"prompt": "a"})
        assert (status, headers["Retry-After"]) == (503, "1")
        assert server.fetch("/health")[0] == 200
    server.wait_until_idle()
    assert server.complete("a", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.full
def test_an_urgent_request_displaces_one_that_then_resumes(server):
    body = {"n": 2, "max_tokens": 3000, "temperature": 1, "seed": 1, "ignore_eos": True}
    before = server.metric("num_preemptions_total")
    with ThreadPoolExecutor(1) as pool:
        victim = pool.submit(server.complete, [5], priority=5, **body)
        wait_for(lambda: server.metric("num_requests_running") == 2)
        server.complete([6], max_tokens=2, priority=0)
        assert server.metric("num_preemptions_total") == before + 1
    assert victim.result().choices == server.complete([5], **body).choices


def test_a_short_prompt_overtakes_a_long_one(server):
    prefilled = server.metric("prompt_tokens_total")
    with server.send("/v1/completions", {"prompt": random_tokens(LENGTH - 1), "max_tokens": 1}):
        wait_for(lambda: server.metric("num_requests_running") == 1)
        server.complete([7] * 10, max_tokens=1)
        wait_for(lambda: server.metric("prompt_tokens_total") > prefilled)
        assert server.metric("prompt_tokens_total") == prefilled + 10
    server.wait_until_idle()


@pytest.mark.full
def test_what_the_cache_cannot_hold_is_refused(tiny):
    with Server(tiny, "--num-blocks", 4) as server:
        with pytest.raises(openai.BadRequestError, match="is 64 tokens"):
            server.complete([5] * 100)
        response = server.complete([5] * 10, max_tokens=100, ignore_eos=True)
        assert (response.choices[0].finish_reason, response.usage.total_tokens) == ("length", 64)


def test_keys_and_origins(tiny):
    origin = "https://app.example"
    with Server(tiny, "--allowed-origins", origin, env={"SAMEBITS_API_KEY": "k"}) as server:
        with pytest.raises(openai.AuthenticationError):
            server.complete("a")
        assert server.fetch("/tokenize", {"prompt": "a"})[0] == 401
        assert {server.fetch(x)[0] for x in ("/health", "/v1/models", "/metrics")} == {200}
        assert server.fetch("/tokenize", {"prompt": "a"}, Authorization="Bearer k")[0] == 200
        asking = {"Access-Control-Request-Method": "POST"}
        for caller, allowed in {origin: origin, "https://other.example": None}.items():
            headers = server.fetch("/v1/completions", None, "OPTIONS", Origin=caller, **asking)[1]
            assert headers["Access-Control-Allow-Origin"] == allowed


@pytest.mark.full
def test_sigterm_drains(roomy):
    with Server(roomy) as server:
        usage = {"stream_options": {"include_usage": True}}
        chunks = server.complete([5], True, max_tokens=3000, ignore_eos=True, **usage)
        next(chunks)
        for pid in (server.process.pid, server.engine_pid):  # as an init system does
            os.kill(pid, signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 3000
        assert server.process.wait(60) == 0 and not is_running(server.engine_pid)


def test_the_engines_death_fails_requests_and_the_server(roomy):
    with Server(roomy) as server, ThreadPoolExecutor(1) as pool:
        whole, chunks = (
            pool.submit(server.complete, **ENDLESS),
            server.complete(stream=True, **ENDLESS),
        )
        wait_for(lambda: server.metric("num_requests_running") == 2)
        os.kill(server.engine_pid, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="engine process has died"):
            list(chunks)
        assert isinstance(whole.exception(), openai.InternalServerError)
        try:
            assert server.fetch("/health")[0] == 503
        except OSError:
            assert server.process.wait(60)
        assert server.process.wait(60) == 1


@pytest.mark.full
def test_the_servers_death_ends_the_engine(roomy):
    with Server(roomy) as server, occupy(server):
        server.process.kill()
        wait_for(lambda: not is_running(server.engine_pid))


@pytest.mark.full
def test_start_up_errors_are_one_line(server, copy):
    (copy / "model.safetensors").unlink()
    for port, cause in {server.port: "cannot listen", 0: "lacks the weights"}.items():
        result = samebits("serve", copy, "--port", port)
        assert result.returncode == 1 and cause in result.stderr
        assert "Traceback" not in result.stderr


def test_bench_serve_loads_a_server(server):
    before = server.metric("generation_tokens_total")
    counts = ["--requests", 4, "--concurrency", 2, "--output-tokens", 30]
    report = json.loads(samebits("bench", "serve", "--url", server.url, *counts, "--json").stdout)
    assert server.metric("generation_tokens_total") - before == 120
    assert report["output tokens/s"] == pytest.approx(30 * report["requests/s"], rel=0.05)
    assert report["first token p99 ms"] >= report["first token p50 ms"] > 0


def test_the_openapi_spec_shows_the_bounds(tiny):
    with Server(tiny) as server:
        fields = server.json("/openapi.json")["components"]["schemas"]["ChatRequest"]["properties"]
    assert fields["n"]["anyOf"][0] == {"type": "integer", "minimum": 1, "maximum": 128}
    assert fields["top_p"]["anyOf"][0] == {"type": "number", "exclusiveMinimum": 0, "maximum": 1}
