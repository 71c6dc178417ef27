"""Two replicas on a Ray that `samebits serve` starts. The tests that break it come last."""

import os
import re
import signal

import pytest
from support.checkpoints import write_model
from support.cluster import (
    SAMPLED,
    assert_same_answers,
    assert_streams_survive_a_death,
    by_replica,
    frozen,
    patiently,
    promised,
    replicas,
    samples,
    total,
    wait_for_replicas,
)
from support.commands import in_process
from support.driving import random_tokens
from support.serving import Server, is_running, wait_for
from support.training import write_adapter

from samebits.util import host

ENDLESS = {"prompt": [5], "max_tokens": 200_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def alone(namespace, plain):
    with Server(plain, "--enable-updates") as server:
        yield server


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def server(namespace, plain, alone, traces, tmp_path_factory):
    flags = ["--replicas", 2, "--trace-file", traces / "t", "--prefill-schedule-interval", 2]
    flags += ["--enable-updates", "--kv-cache-dir", tmp_path_factory.mktemp("kv")]
    flags += ["--record", traces.parent / "runs"]
    env = {"SAMEBITS_HANG_SECONDS": "10"}
    with patiently(Server, plain, *flags, env=env) as started:
        wait_for_replicas(started, decode=2)
        yield started


def test_two_replicas_give_the_bits_of_one_process(server, alone):
    assert_same_answers(server, alone)
    body = SAMPLED | {"prompt": [[5 + i] for i in range(16)]}
    assert promised(server.json("/v1/completions", body)) == promised(
        alone.json("/v1/completions", body)
    )
    assert all(by_replica(server, "generation_tokens_total").values())


def test_a_clusters_episode_is_recorded_and_replays_on_one_process(server, alone, traces):
    first = server.json("/v1/responses", {"input": "An episode", "max_output_tokens": 8})
    body = {"input": "More", "max_output_tokens": 8, "previous_response_id": first["id"]}
    server.json("/v1/responses", body)
    for url in (alone.url, server.url):
        status, printed = in_process("replay", traces.parent / "runs", first["id"], "--url", url)
        assert status == 0 and printed.startswith("2 steps"), printed


def test_embeddings_and_scores_are_those_of_one_process(server, alone):
    texts = [f"Text number {number}. " * number for number in range(1, 9)]
    bodies = {"/v1/embeddings": {"input": texts}, "/score": {"queries": "a", "documents": texts}}
    before = total(server, "request_success_total")
    for path, body in bodies.items():
        assert server.json(path, body)["data"] == alone.json(path, body)["data"]
    assert total(server, "request_success_total") >= before + 2 * len(texts)


def test_responses_and_messages_are_those_of_one_process(server, alone):
    own = {"seed": 1, "max_tokens": 30, "return_token_ids": True}
    said = [{"role": "user", "content": "Say something."}]
    for path, given, field in (
        ("responses", "input", "output"),
        ("messages", "messages", "content"),
    ):
        ours, theirs = (x.json(f"/v1/{path}", own | {given: said}) for x in (server, alone))
        assert (ours[field], ours["token_ids"]) == (theirs[field], theirs["token_ids"])
    *_, last = server.client.responses.create(model="m", input=said, stream=True, extra_body=own)
    assert last.response.token_ids == ours["token_ids"]


def test_the_other_routes_and_refusals_are_the_servers(server, alone):
    unenforceable = {"prompt": ["a", "b"], "stream": True, "structured_outputs": {"regex": "(("}}
    requests = [
        ("/health", None, 200),
        ("/tokenize", {"prompt": "abc"}, 200),
        ("/v1/completions", {"prompt": "a", "temperature": -1}, 400),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404),
        ("/v1/completions", unenforceable, 400),
    ]
    for path, body, status in requests:
        assert server.fetch(path, body)[::2] == (status, alone.fetch(path, body)[2])


def test_metrics_cover_both_replicas(server, alone):
    before = server.metric("generation_tokens_total")
    server.complete([[5 + i] for i in range(8)], max_tokens=5, ignore_eos=True)
    assert server.metric("generation_tokens_total") == before + 40
    of_an_engine = {
        x.name for x in samples(alone) if not re.match("samebits:(http|aborted)", x.name)
    }
    for name in replicas(server):
        own = {x.name for x in samples(server) if x.labels.get("replica") == name}
        assert own == of_an_engine | {"samebits:replica_info"}
    assert any(x.labels.get("route") == "/v1/completions" for x in samples(server))


def test_each_replica_writes_a_trace_of_its_own(server, traces):
    assert {x.name for x in traces.iterdir()} == {f"t.decode.{name}" for name in replicas(server)}


def test_replicas_divide_the_machine(server):
    threads = [int(labels["threads"]) for labels in replicas(server).values()]
    assert threads == [max(host.usable_cores() // 2, 1)] * 2
    caches = [x.labels for x in samples(server) if x.name == "vllm:cache_config_info"]
    block_bytes = 16 * 2 * 2 * 2 * 24 * 2  # tokens, K and V, layers, heads, head_dim, float16
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < sum(int(x["num_gpu_blocks"]) for x in caches) * block_bytes < memory / 2


def test_each_turn_goes_where_the_last_one_went(server):
    conversations = [random_tokens(64, seed=100 + i) for i in range(10)]
    for turn in range(3):
        for tokens in conversations:
            usage = server.complete(tokens, max_tokens=1).usage
            assert usage.prompt_tokens_details.cached_tokens == 64 * turn
            tokens += tokens[:64]


def test_a_shared_prefix_spreads_under_load_and_disconnects_abort(server):
    finished, body = server.metric("request_success_total"), ENDLESS | {"prompt": [9] * 64}
    connections = [server.send("/v1/completions", body | {"stream": i < 4}) for i in range(8)]
    wait_for(lambda: total(server, "num_requests_running") == 8)
    assert min(by_replica(server, "num_requests_running").values()) >= 3
    for connection in connections:
        connection.close()
    server.wait_until_idle()
    assert server.metric("request_success_total") == finished


def test_killing_a_replica_under_eight_streams_changes_nothing(server, alone, pool):
    victim, _ = assert_streams_survive_a_death(server, alone, pool)
    assert server.fetch("/health")[0] == 200
    wait_for(lambda: len(replicas(server).keys() - {victim}) == 2, 300)
    server.json("/reset_prefix_cache", {})
    before = total(server, "disk_cache_hits_total")
    assert_same_answers(server, alone)
    assert total(server, "disk_cache_hits_total") > before


def test_a_responses_stream_outlives_its_replica(server, alone, pool):
    form = {"structured_outputs": {"regex": "(a|é|€){300}"}}
    own = {"seed": 1, "max_tokens": 400, "top_logprobs": 1, "return_token_ids": True} | form

    def read(where, events):
        asked = where.client.responses.create(model="m", input="Go.", stream=True, extra_body=own)
        for event in asked:
            events.append(event)
        assert [x.sequence_number for x in events] == list(range(len(events)))
        text = "".join(x.delta for x in events if x.type == "response.output_text.delta")
        kinds = [x.type for x in events if not x.type.endswith(("delta", "in_progress"))]
        return kinds, text, events[-1].response.output, events[-1].response.token_ids

    pids, events = {name: int(x["pid"]) for name, x in replicas(server).items()}, []
    resumed = by_replica(server, "resumed_requests_total")
    with frozen(pids.values()) as creep_until:
        reading = pool.submit(read, server, events)
        creep_until(lambda: any(x.type == "response.output_text.delta" for x in events))
        running = by_replica(server, "num_requests_running")
        victim, survivor = sorted(running, key=running.get, reverse=True)
        os.kill(pids[victim], signal.SIGKILL)
    assert reading.result() == read(alone, [])
    assert by_replica(server, "resumed_requests_total")[survivor] == resumed[survivor] + 1
    wait_for(lambda: len(replicas(server).keys() - {victim}) == 2, 300)


def test_an_engine_that_hangs_is_ended_and_its_streams_go_on(server, alone, pool):
    before = replicas(server)
    assert "no progress" not in server.log  # earlier tests gave no false alarm
    victim, _ = assert_streams_survive_a_death(server, alone, pool, hang=True)
    wait_for(lambda: "The engine has made no progress for 10 s" in server.log)
    assert not is_running(before[victim]["pid"])
    wait_for(lambda: len(replicas(server).keys() - {victim}) == 2, 300)


def test_while_a_successor_fails_to_load_the_other_replica_answers(server, alone, plain):
    weights, (victim, survivor) = plain / "model.safetensors", replicas(server).values()
    assert "safetensors" not in server.log
    hidden = weights.rename(plain / "hidden")
    try:
        os.kill(int(victim["pid"]), signal.SIGKILL)
        wait_for(lambda: "safetensors" in server.log, 300)
        assert list(replicas(server)) == [survivor["replica"]] and server.is_healthy()
        assert_same_answers(server, alone)
    finally:
        hidden.rename(weights)
    wait_for_replicas(server, decode=2)


def test_updates_and_adapters_reach_every_replica_and_a_successor(server, alone, tmp_path, pool):
    new = write_model(tmp_path / "new", seed=1, max_position_embeddings=200_000)
    adapter = {"lora_name": "a", "lora_path": str(write_adapter(tmp_path / "a", new).lora_path)}
    body = SAMPLED | {"prompt": [[5 + i] for i in range(16)]}

    def assert_all_answer_alike():
        for model in ("a", "m"):
            before, own = by_replica(server, "generation_tokens_total"), body | {"model": model}
            ours, theirs = (promised(x.json("/v1/completions", own)) for x in (server, alone))
            after = by_replica(server, "generation_tokens_total")
            assert ours == theirs and all(after[name] > before[name] for name in before)

    long = body | {"max_tokens": 300}
    old = promised(alone.json("/v1/completions", long))
    running = pool.submit(server.json, "/v1/completions", long)
    wait_for(lambda: total(server, "num_requests_running") or running.done())
    for each in (server, alone):
        assert each.json("/update_weights", {"weight_dir": str(new)})["fingerprint"] != old[0]
        assert each.fetch("/v1/load_lora_adapter", adapter)[0] == 200
    assert promised(running.result()) == old
    assert_all_answer_alike()
    victim, labels = replicas(server).popitem()
    os.kill(int(labels["pid"]), signal.SIGKILL)
    wait_for(lambda: len(replicas(server).keys() - {victim}) == 2, 300)
    assert_all_answer_alike()
    for path in ("/sleep", "/wake_up"):
        server.json(path, {})
    assert_all_answer_alike()


def test_sigterm_drains_and_ends_every_engine(server):
    pids = [int(labels["pid"]) for labels in replicas(server).values()]
    usage = {"stream_options": {"include_usage": True}}
    chunks = server.complete([5], True, max_tokens=500, ignore_eos=True, **usage)
    with frozen(pids):
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not server.is_healthy())
    assert list(chunks)[-1].usage.completion_tokens == 500
    assert server.process.wait(120) == 0
    wait_for(lambda: not any(map(is_running, pids)))
