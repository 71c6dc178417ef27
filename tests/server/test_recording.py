"""A server that records, and replays through it."""

import contextlib
import http.client
import json
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from support.agents import FLAT_TOOLS, THEIR_TOOLS, user, write_agent
from support.commands import in_process
from support.records import as_json, episodes, steps_of, stored_bytes
from support.serving import Server, wait_for
from support.training import write_adapter, write_trained

KEY = "made-up-key-0123"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
BODIES = {
    "/v1/chat/completions": {"messages": user("@call")},
    "/v1/completions": {"prompt": "@call", "n": 2},
    "/v1/responses": {"input": user("@call"), "tools": FLAT_TOOLS},
    "/v1/messages": {"messages": user("@call"), "tools": THEIR_TOOLS},
    "/inference/v1/generate": {"token_ids": [5, 6]},
}


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def server(parrot, record):
    with Server(parrot, "--record", record, "--api-key", KEY, "none") as started:
        yield started


def post(server, path, body, **headers):
    status, _, text = server.fetch(path, body, **AUTHORISED, **headers)
    assert status == 200, text
    return text


def latest(record):
    return steps_of(record, episodes(record)[-1])[-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_every_route_is_recorded_and_replays(server, record, path, stream):
    body = BODIES[path] | {"max_tokens": 9, "temperature": 30, "stream": stream}
    text, step = post(server, path, body), latest(record)
    assert step["route"] == path and body.items() <= step["request"].items()
    assert all(str(step[name]) in text for name in ("response_id", "seed", "noise_key"))
    assert '"logprob"' not in text and len(step["answers"]) == body.get("n", 1)
    for through in ([], ["--url", server.url, "--api-key", KEY]):
        status, printed = in_process("replay", record, step["response_id"], *through)
        assert status == 0 and printed.startswith("1 step,"), printed
    assert latest(record) == step  # a replay is not recorded


def test_each_prompt_of_a_request_is_a_step(server, record):
    post(server, "/v1/completions", {"prompt": ["one", "two"], "max_tokens": 2})
    steps = [steps_of(record, episode)[0] for episode in episodes(record)[-2:]]
    assert sorted(step["request"]["prompt"] for step in steps) == ["one", "two"]


def test_a_session_header_joins_steps_that_share_no_text(server, record):
    def ask(session, messages):
        reply = post(
            server, "/v1/chat/completions", {"messages": messages}, **{"session-id": session}
        )
        return [*messages, json.loads(reply)["choices"][0]["message"]]

    first = ask("s1", user("@done"))
    ask("s2", user("@done"))
    ask("s1", user("A title? @done"))
    ask("s1", first + user("More @done"))
    one, other = (x for x in episodes(record) if x["session"])
    assert [x["parent"] for x in steps_of(record, one)] == [None, 1, 1] and other["steps"] == 1


def test_a_client_that_leaves_is_recorded_as_aborted(server, record):
    stream = server.complete(
        "Endless", stream=True, max_tokens=None, ignore_eos=True, allowed_token_ids=[70]
    )
    next(stream), stream.close()
    [episode] = wait_for(lambda: episodes(record, "--grep", "Endless"))
    assert steps_of(record, episode)[0]["answers"][0]["finish_reason"] in ("abort", "length")
    assert in_process("replay", record, episode["id"])[0] == 0


def test_no_key_is_kept(server, record):
    hosted = {"type": "mcp", "authorization": "another-made-up-key"}
    post(
        server, "/v1/responses", {"input": "@done", "api_key": KEY, "tools": [hosted], "user": KEY}
    )
    assert "made-up" not in json.dumps(latest(record)) and not latest(record)["is_redacted"]

    spelt = json.loads(
        post(server, "/v1/responses", {"input": f"KEY={KEY} @done"}, **{"session-id": KEY})
    )
    step = latest(record)
    assert (
        step["is_redacted"] and not step["prompt_token_ids"] and "made-up" not in json.dumps(step)
    )
    assert KEY.encode() not in stored_bytes(record)
    assert as_json("replay", record, spelt["id"])["refused"] == 1
    # The conversation goes on whole, from memory.
    assert KEY in post(server, f"/v1/responses/{spelt['id']}/input_items", None)
    as_json("forget", record, spelt["id"])


def test_anthropics_tool_runner_is_forked_and_runs_on(server, record):
    @anthropic.beta_tool
    def look(city: str) -> str:
        """Looks."""
        return "Snow"

    def run(messages):
        client = anthropic.Anthropic(base_url=server.url, api_key=KEY)
        body = {"model": "m", "max_tokens": 40, "system": "Be brief.", "messages": messages}
        return list(client.beta.messages.tool_runner(tools=[look], **body))

    run(user("A runner: @call"))
    [episode] = episodes(record, "--grep", "A runner")
    assert "messages" in steps_of(record, episode)[1]["request"]
    assert steps_of(record, episode)[1]["request"]["thread"]["type"] == "continue"
    edit = ["--step", 2, "--tool-result", "Sun", "--url", server.url, "--api-key", KEY]
    fork = as_json("fork", record, episode["id"], *edit)
    [last] = run(fork["history"])
    assert last.noise_key == steps_of(record, episode)[1]["noise_key"]
    assert [x["steps"] for x in episodes(record, "--grep", "A runner")] == [2, 2]
    assert in_process("replay", record, fork["id"])[0] == 0


def test_a_request_may_insist_on_a_fingerprint(server):
    own = server.complete("a", max_tokens=1).system_fingerprint
    for path, body in (BODIES | {"/v1/embeddings": {"input": "a"}}).items():
        body = body | {"max_tokens": 1}
        post(server, path, body | {"system_fingerprint": own})
        for field, header in (
            ({"system_fingerprint": "n3-x"}, {}),
            ({}, {"X-Samebits-Fingerprint": "n3-x"}),
        ):
            status, _, text = server.fetch(path, body | field, **AUTHORISED, **header)
            assert status == 400 and "fingerprint_mismatch" in text and own in text


@pytest.mark.full
def test_answers_and_conversations_survive_a_kill(parrot, tmp_path):
    with Server(parrot, "--record", tmp_path) as server:

        def ask_until_killed(client):
            received = []
            with contextlib.suppress(OSError, http.client.HTTPException):
                while True:
                    if len(received) == 10 and not client:
                        server.process.send_signal(signal.SIGKILL)
                    received.append(server.json("/v1/responses", {"input": "@done"})["id"])
            return received

        with ThreadPoolExecutor(4) as pool:
            received = [x for ids in pool.map(ask_until_killed, range(4)) for x in ids]
    recorded = {steps_of(tmp_path, episode)[0]["response_id"] for episode in episodes(tmp_path)}
    assert len(received) >= 10 and recorded >= set(received)
    with Server(parrot, "--record", tmp_path) as server:
        server.json("/v1/responses", {"input": "More @done", "previous_response_id": received[-1]})
    assert sorted(x["steps"] for x in episodes(tmp_path))[-2:] == [1, 2]


@pytest.mark.full
def test_a_server_with_a_full_disk_goes_on(parrot, tmp_path):
    with Server(parrot, "--record", tmp_path) as server:
        limit = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (20_000, -1))
        first = server.json("/v1/responses", {"input": "@done"})
        body = {"input": "@done", "previous_response_id": first["id"]}
        assert (
            server.json("/v1/responses", body)["usage"]["input_tokens"]
            > first["usage"]["total_tokens"]
        )
        assert "Cannot record" in server.log and not episodes(tmp_path)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limit)
        server.json("/v1/responses", body)
        assert (
            len(episodes(tmp_path)) == 1 and episodes(tmp_path, "--events")[-1]["event"] == "lost"
        )


@pytest.mark.full
def test_a_servers_updates_and_adapters_are_events_and_replay(tiny, tmp_path):
    record, adapter = tmp_path / "runs", write_adapter(tmp_path / "adapter", tiny).lora_path
    with Server(tiny, "--record", record, "--enable-updates") as server:
        old = server.complete("a").system_fingerprint
        server.json("/update_weights", {"path": str(write_trained(tmp_path / "trained", tiny))})
        assert server.fetch("/v1/completions", {"prompt": "a", "system_fingerprint": old})[0] == 400
        server.fetch("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": str(adapter)})
        adapted = server.json("/v1/completions", {"prompt": "b", "model": "x"})["id"]
        assert in_process("replay", record, adapted, "--url", server.url)[0] == 0
        [parts] = as_json("replay", record, "--url", server.url)["fingerprint_differences"]
        assert list(parts) == ["weights"]
        server.fetch("/v1/unload_lora_adapter", {"lora_name": "x"})
    events = [x["event"] for x in episodes(record, "--events")]
    assert events == ["start", "update_weights", "load_adapter", "unload_adapter"]
    assert in_process("replay", record)[0] == 0
