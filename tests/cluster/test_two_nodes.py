"""Two Ray nodes of one core each, in namespaces that a veth pair joins."""

import json
import os
import signal
import subprocess

import pytest
from support.checkpoints import TINY, edit_json
from support.cluster import (
    BIN,
    EARLY_EXIT,
    SAMPLED,
    Stream,
    assert_same_answers,
    assert_streams_survive_a_death,
    family_of,
    frozen,
    parent_of,
    patiently,
    promised,
    ray_node,
    replicas,
    total,
    wait_for_replicas,
)
from support.commands import samebits
from support.driving import random_tokens
from support.network import bytes_crossed, neighbour
from support.serving import Client, Server, is_running, wait_for

NEAR, FAR, PORT = "10.77.0.1", "10.77.0.2", 8000
ADDRESS = f"{NEAR}:6379"
JOINING = ["--ray-address", ADDRESS, "--port", PORT]
DISAGGREGATED = [*JOINING, "--prefill-replicas", 1, "--prefill-threshold", 32]
LOOPED = TINY / "ouro"


@pytest.fixture(scope="module")
def nodes(namespace, tmp_path_factory):
    logs, small = (
        tmp_path_factory.mktemp("nodes"),
        ["--num-cpus=1", "--object-store-memory=200000000"],
    )
    head = ["--head", "--port=6379", "--include-dashboard=false", f"--node-ip-address={NEAR}"]
    joining = [f"--address={ADDRESS}", f"--node-ip-address={FAR}"]
    with (
        neighbour(NEAR, FAR) as inside,
        patiently(ray_node, logs / "near", *head, *small),
        patiently(ray_node, logs / "far", *joining, *small, inside=inside),
    ):
        yield


@pytest.fixture(scope="module")
def looped_alone(namespace):
    with Server(LOOPED) as server:
        yield server


def assert_hands_over(server, alone, length, token_bytes, **extra):
    """Check a hand-over with two choices, and a prompt that ends inside a block.

    Returns the snapshot's size.
    """
    body = SAMPLED | {"prompt": random_tokens(length, seed=50), "n": 2, "max_tokens": 20} | extra
    ours = server.json("/v1/completions", body)
    assert promised(ours) == promised(alone.json("/v1/completions", body))
    assert total(server, "prompt_tokens_total", "prefill") == length
    assert total(server, "snapshot_tokens_total") == length
    assert total(server, "snapshot_bytes_total") == (length + -length % 16) * token_bytes
    # One position for each token after the first, and none of the prompt's.
    assert total(server, "computed_tokens_total") == 2 * 19
    return total(server, "snapshot_bytes_total")


class TestPlainModel:
    @pytest.fixture(scope="class")
    @staticmethod
    def alone(namespace, plain):
        with Server(plain) as server:
            yield server

    @pytest.fixture(scope="class")
    @staticmethod
    def server(nodes, plain, alone):
        with Server(plain, *DISAGGREGATED, "--max-num-batched-tokens", 128) as started:
            wait_for_replicas(started, decode=1, prefill=1)
            yield started

    def test_a_snapshot_crosses_between_nodes_and_nothing_is_recomputed(self, server, alone):
        roles = ("prefill", "decode")
        assert {x["node"] for role in roles for x in replicas(server, role).values()} == {NEAR, FAR}
        before, token_bytes = bytes_crossed(), 2 * 2 * 2 * 24 * 2
        size = assert_hands_over(server, alone, 5003, token_bytes)
        assert bytes_crossed() - before > size
        assert_same_answers(server, alone)

    def test_a_short_prompt_prefills_where_it_decodes(self, server):
        for length, role in {31: "decode", 32: "prefill"}.items():
            before = total(server, "prompt_tokens_total", role)
            server.complete([7] * length)
            assert total(server, "prompt_tokens_total", role) == before + length

    def test_a_disconnect_aborts_on_whichever_replica_holds_the_work(self, server):
        finished = server.metric("request_success_total")
        for length, role in {199_000: "prefill", 100: "decode"}.items():
            body = {"prompt": [8] * length, "max_tokens": None, "ignore_eos": True}
            with server.send("/v1/completions", body):
                wait_for(lambda role=role: total(server, "num_requests_running", role) == 1)
            server.wait_until_idle()
        assert server.metric("request_success_total") == finished
        assert server.metric("prompt_tokens_total") < 199_000

    def test_a_snapshot_that_went_with_its_maker_is_computed_again(self, server, alone, pool):
        stream = Stream(SAMPLED | {"prompt": random_tokens(300, seed=54), "max_tokens": 20})
        [maker], [decoder] = (replicas(server, role).values() for role in ("prefill", "decode"))
        makers_actor, before = parent_of(maker["pid"]), total(server, "computed_tokens_total")
        with frozen([parent_of(decoder["pid"])]):  # so that it cannot fetch the snapshot yet
            reading = pool.submit(stream.read, server)
            wait_for(lambda: stream.begun)
            os.kill(int(maker["pid"]), signal.SIGKILL)
            wait_for(lambda: not is_running(makers_actor))
        assert reading.result().choices == Stream(stream.body).read(alone).choices
        assert total(server, "computed_tokens_total") == before + 300 + 19
        wait_for(lambda: "A snapshot was lost" in server.log)
        wait_for(lambda: replicas(server, "prefill").keys() - {maker["replica"]}, 300)

    def test_killing_the_prefill_replica_in_mid_prefill_changes_nothing(
        self, server, alone, plain, pool
    ):
        edit_json(plain / "generation_config.json", top_k=5)  # its successor will differ
        body = SAMPLED | {"prompt": random_tokens(10_000, seed=51), "n": 2}
        [victim] = replicas(server, "prefill").values()
        before = total(server, "computed_tokens_total", "prefill")
        prefilled = total(server, "prompt_tokens_total")
        with frozen([int(victim["pid"])]) as creep_until:
            answer = pool.submit(server.json, "/v1/completions", body)
            creep_until(lambda: total(server, "computed_tokens_total", "prefill") > before)
            assert total(server, "computed_tokens_total", "prefill") < before + 10_000
            os.kill(int(victim["pid"]), signal.SIGKILL)
        assert promised(answer.result()) == promised(alone.json("/v1/completions", body))
        # No prefill replica was up, so the decode replica did it.
        assert total(server, "prompt_tokens_total") == prefilled + 10_000

        wait_for(lambda: replicas(server, "prefill").keys() - {victim["replica"]}, 300)
        assert_same_answers(server, alone)
        assert total(server, "computed_tokens_total", "prefill") == 0
        wait_for(lambda: "gets no work: its fingerprint" in server.log)


def test_a_replica_that_cannot_load_ends_the_command_with_the_cause(nodes):
    result = samebits("serve", LOOPED, *JOINING, "--num-blocks", 2)
    assert result.returncode == 1
    last = result.stderr.splitlines()[-1]
    assert last.startswith("error: max_model_len is") and "the cache holds only 32 tokens" in last


def test_a_looped_model_hands_over_every_kv_layer_and_outlives_its_only_decoder(
    nodes, looped_alone, pool
):
    config = json.loads((LOOPED / "config.json").read_text())
    planes = config["num_hidden_layers"] * config["total_ut_steps"]
    token_bytes = planes * 2 * config["num_key_value_heads"] * config["head_dim"] * 2
    with Server(LOOPED, *DISAGGREGATED, "--max-num-batched-tokens", 8) as server:
        wait_for_replicas(server, decode=1, prefill=1)
        assert_hands_over(server, looped_alone, 75, token_bytes, **EARLY_EXIT)
        assert_same_answers(server, looped_alone, **EARLY_EXIT)

        body = SAMPLED | EARLY_EXIT | {"prompt": random_tokens(40, seed=52), "max_tokens": 400}
        stream, [victim] = Stream(body), replicas(server).values()
        with frozen([int(victim["pid"])]) as creep_until:
            reading = pool.submit(stream.read, server)
            creep_until(lambda: stream.begun and len(stream.choices[0].get("token_ids", ())) > 1)
            os.kill(int(victim["pid"]), signal.SIGKILL)
        wait_for(lambda: not server.is_healthy())
        assert reading.result().choices == Stream(body).read(looped_alone).choices
        # The successor was given the same snapshot, and computed only the output again.
        assert server.is_healthy() and total(server, "computed_tokens_total") == 399

        # A request that is still in prefill when the server is told to stop needs a decoder too.
        body |= {"prompt": random_tokens(500, seed=53), "max_tokens": 5}
        [prefiller] = replicas(server, "prefill").values()
        before = total(server, "computed_tokens_total", "prefill")
        with frozen([int(prefiller["pid"])]) as creep_until:
            reading = pool.submit(Stream(body).read, server)
            creep_until(lambda: total(server, "computed_tokens_total", "prefill") > before)
            server.process.terminate()
            wait_for(lambda: not server.is_healthy())
        assert reading.result().choices == Stream(body).read(looped_alone).choices
        assert server.process.wait(120) == 0


def test_ray_places_a_replicas_ranks_on_both_nodes_and_restarts_them(nodes, looped_alone, pool):
    with Server(LOOPED, *JOINING, "--tensor-parallel-size", 2) as server:
        wait_for_replicas(server, decode=1)
        body = SAMPLED | EARLY_EXIT | {"prompt": random_tokens(40, seed=55), "max_tokens": 60}
        stream, [victim] = Stream(body), replicas(server).values()
        pids = rank_processes()
        assert len({os.readlink(f"/proc/{pid}/ns/net") for pid in pids}) == len(pids) == 2
        with frozen([int(victim["pid"])]) as creep_until:
            reading = pool.submit(stream.read, server)
            creep_until(lambda: stream.begun and len(stream.choices[0].get("token_ids", ())) > 1)
            os.kill(pids[1], signal.SIGKILL)
        assert reading.result().choices == Stream(body).read(looped_alone).choices
        assert total(server, "resumed_requests_total") == 1 and not any(map(is_running, pids))


def rank_processes():
    """The ranks that this test's own Ray nodes have started."""
    listing = ["ps", "-o", "pid=,args=", "-p", ",".join(map(str, family_of(os.getpid())))]
    rows = map(str.split, subprocess.check_output(listing, text=True).splitlines())
    return [
        int(row[0]) for row in rows if row[2:] == ["-P", "-m", "samebits.backends.ranks.process"]
    ]


def test_serve_run_deploys_looped_replicas_that_survive_a_death(
    nodes, looped_alone, pool, tmp_path
):
    """The file is what KubeRay takes, and Serve's autoscaler sets the number of replicas.

    The application stays deployed, so this test comes last.
    """
    scaling = {"min_replicas": 2, "max_replicas": 2}
    application = {
        "import_path": "samebits.cluster.app:build",
        "args": {"model": str(LOOPED), "served_model_name": "m", "threads": "1"},
        "deployments": [{"name": "decode", "num_replicas": "auto", "autoscaling_config": scaling}],
    }
    file = tmp_path / "serve.yaml"
    http = {"host": "127.0.0.1", "port": PORT, "keep_alive_timeout_s": 75}
    file.write_text(json.dumps({"http_options": http, "applications": [application]}))
    subprocess.run([BIN / "serve", "run", "--address", ADDRESS, "--non-blocking", file], check=True)
    server = Client(f"http://127.0.0.1:{PORT}")
    wait_for(server.is_healthy, 300)
    wait_for_replicas(server, decode=2)
    assert_same_answers(server, looped_alone, **EARLY_EXIT)
    _, streams = assert_streams_survive_a_death(server, looped_alone, pool, **EARLY_EXIT)
    assert len({depth for x in streams for depth in x.choices[0]["exit_loops"]}) > 1
