"""Several models behind one port, each against the same model alone."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from support.checkpoints import write_model
from support.commands import in_process, samebits
from support.driving import greedy, run
from support.serving import Server, is_running, wait_for

from samebits import LLM
from samebits.client import UpdateClient
from samebits.config import EngineConfig
from samebits.loading.survey import Footprint, survey
from samebits.server.hosting.memory import cache_shares, choose_victims
from samebits.server.hosting.options import HostingOptions, list_models
from samebits.server.options import ServerOptions

LENGTH = 100_000
ENDLESS = {"prompt": [5], "max_tokens": LENGTH, "ignore_eos": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: write_model(tmp_path_factory.mktemp(name), seed=seed, max_position_embeddings=LENGTH)
        for seed, name in enumerate("ab")
    }


def named(models):
    return [f"{name}={folder}" for name, folder in models.items()]


def room_for_one(models):
    return ["--memory", survey(str(models["a"]), EngineConfig()).footprint.fixed * 3 // 2]


def ask(server, model):
    body = {"model": model, "prompt": "hi", "temperature": 0, "max_tokens": 6, "logprobs": 0}
    reply = server.json("/v1/completions", body | {"ignore_eos": True})
    return reply["system_fingerprint"], reply["choices"][0]["logprobs"]["token_logprobs"]


def alone(folder, **options):
    with LLM(folder, **options) as llm:
        [choice] = run(llm, "hi", greedy(6)).outputs
        pairs = zip(choice.logprobs, choice.token_ids, strict=True)
        return llm.fingerprint, [entry[token].logprob for entry, token in pairs]


def loaded(server):
    return [card["id"] for card in server.json("/v1/models")["data"] if card["loaded"]]


def pid_of(server, model):
    return int(re.findall(rf"engine is process (\d+) model={model}\n", server.log)[-1])


@pytest.mark.full
def test_models_load_on_demand_with_their_own_options_and_bits(models, folders, tmp_path):
    listed = {"a": str(models["a"]), "b": {"model": str(models["b"]), "quantization": "int8"}}
    listed["embed"] = {"model": str(folders["bert"]), "unload-after": "0.2s"}
    (config := tmp_path / "app.yaml").write_text(yaml.dump({"models": listed}))
    with Server(["--config", config], "--record", tmp_path / "runs") as server:
        cards = {card["id"]: card for card in server.json("/v1/models")["data"]}
        assert "chat" in cards["a"]["tasks"] and "generate" not in cards["embed"]["tasks"]
        assert not loaded(server)
        assert ask(server, "b") == alone(models["b"], quantization="int8")
        assert loaded(server) == ["b"] and ask(server, "a") == alone(models["a"])

        assert server.json("/pooling", {"model": "embed", "input": "hi"})["data"]
        wait_for(lambda: not is_running(pid_of(server, "embed")))
        assert loaded(server) == ["a", "b"] and server.metric("model_loads_total") == 3

        for name, status in ((str(models["a"]), 404), (None, 400)):
            found, _, text = server.fetch("/v1/completions", {"model": name, "prompt": "hi"})
            assert found == status and "a, b, embed" in text
        for where in ([], ["--url", server.url]):
            status, printed = in_process("replay", tmp_path / "runs", *where)
            assert not status and "2 steps" in printed


@pytest.mark.full
def test_models_that_do_not_fit_together_take_turns_and_lose_no_request(models):
    expected = {name: alone(folder) for name, folder in models.items()}
    with Server(named(models), *room_for_one(models)) as server, ThreadPoolExecutor(8) as pool:
        with server.send("/v1/completions", ENDLESS | {"model": "a", "max_tokens": 50_000}):
            wait_for(lambda: loaded(server) and server.metric("num_requests_running"))
            first, waiting = pid_of(server, "a"), pool.submit(ask, server, "b")
            made = server.metric("generation_tokens_total")
            wait_for(lambda: server.metric("generation_tokens_total") > made + 200)
            assert not waiting.done() and loaded(server) == ["a"]
        assert waiting.result() == expected["b"] and not is_running(first)
        names = list("abababab")
        assert list(pool.map(lambda x: ask(server, x), names)) == [expected[x] for x in names]
        assert len(loaded(server)) == 1 and server.metric("model_loads_total") <= 5
        assert "Traceback" not in server.log


@pytest.mark.full
def test_a_death_a_slow_load_and_a_failed_load_disturb_no_other_model(models, tmp_path):
    slow = shutil.copytree(models["b"], tmp_path / "slow")
    with Server(named(models | {"c": slow})) as server, ThreadPoolExecutor(1) as pool:
        expected = {name: ask(server, name) for name in "ab"}
        os.kill(pid_of(server, "b"), signal.SIGKILL)
        wait_for(lambda: loaded(server) == ["a"])
        assert server.is_healthy() and {name: ask(server, name) for name in "ab"} == expected

        (path := slow / "config.json").unlink()
        os.mkfifo(path)  # reading it lasts until somebody writes
        loading = pool.submit(server.fetch, "/v1/completions", {"model": "c", "prompt": "hi"})
        wait_for(lambda: "Loading c" in server.log)
        assert ask(server, "a") == expected["a"] and not loading.done()
        with path.open("w") as pipe:
            path.unlink()
            path.write_text("{")
            pipe.write("{")
        status, _, text = loading.result()
        assert status == 503 and "config.json" in text
        shutil.copy(models["b"] / "config.json", path)
        assert ask(server, "c") == expected["b"]


@pytest.mark.full
def test_a_model_that_an_admin_has_changed_is_never_reloaded_without_the_change(models):
    flags = ["--enable-updates", "--unload-after", "0.1s", *room_for_one(models)]
    with Server(named(models), *flags) as server:
        update = {"weight_dir": str(models["b"])}
        UpdateClient(server.url, model="a").request("POST", "/update_weights", json=update)
        status, _, text = server.fetch("/v1/completions", {"model": "b", "prompt": "hi"})
        assert status == 503 and "an admin has changed" in text
        assert ask(server, "a") == alone(models["b"])
        os.kill(pid_of(server, "a"), signal.SIGKILL)
        wait_for(lambda: not loaded(server))
        assert server.fetch("/v1/completions", {"model": "a", "prompt": "hi"})[0] == 503


@pytest.mark.full
def test_reloads_repeat_no_seed_and_leak_no_file(models):
    with Server(named(models)[:1], "--seed", 1, "--unload-after", 0) as server:
        texts, counts = [], []
        for turn in range(1, 7):
            texts.append(server.json("/v1/completions", {"prompt": "hi"})["choices"][0]["text"])
            wait_for(lambda turn=turn: server.log.count("Unloaded a") == turn)
            counts.append(len(os.listdir(f"/proc/{server.process.pid}/fd")))
        # The latest stay's two files may wait for a collection.
        assert len(set(texts)) == 6 and counts[-1] <= counts[0] + 2


def test_a_model_that_cannot_fit_is_refused_at_the_start_and_told_what_would(tmp_path):
    write_model(tmp_path)
    overrides = '{"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 20}'
    flags = ["--hf-overrides", overrides, "--memory", "4G", "--port", 0]
    result = samebits("serve", f"big={tmp_path}", *flags)
    assert result.returncode == 1
    assert re.search(r"'big': it needs .* only 4.00 GiB .* --quantization int4", result.stderr)


@pytest.mark.parametrize(
    ("words", "hosting", "message"),
    [
        (["a=x", "a=y"], {}, "'a' is given to more than one"),
        (["a="], {}, "NAME=MODEL"),
        ([], {"models": {"a": {"model": "x", "port": 1}}}, "option of the whole server"),
        ([], {"models": {"a": {"model": "x", "max-model-le": 1}}}, "'a'.*did you mean"),
        (["a=x"], {"memory": "lots"}, "a size such as 8G"),
        (["a=x"], {"unload_after": "soon"}, "a duration such as"),
    ],
)
def test_a_bad_list_is_explained(words, hosting, message):
    with pytest.raises(ValueError, match=message):
        list_models(tuple(words), EngineConfig(), ServerOptions(), HostingOptions(**hosting))


def test_caches_share_what_the_weights_leave():
    sizes = {"least_cache": 1, "usual_cache": 10, "full_cache": 50}
    chat, encoder = (Footprint(fixed=100, grows=grows, **sizes) for grows in (True, False))
    assert cache_shares([chat, chat, encoder], 400) == [45, 45, 10]
    assert cache_shares([chat, chat], 150) == [30, 30]


def test_no_more_models_are_unloaded_than_must_be():
    sizes = {"oldest": 1, "older": 10, "new": 10}
    assert [choose_victims(sizes, x) for x in (0, 1, 5, 11, 22)] == [
        [],
        ["oldest"],
        ["older"],
        ["oldest", "older"],
        None,
    ]
