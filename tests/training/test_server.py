"""The routes of --enable-updates, against the library."""

import asyncio
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from types import SimpleNamespace

import aiohttp
import pytest
import torch
from support.checkpoints import read_tensors, write_model
from support.commands import samebits
from support.driving import chosen_logprobs, random_tokens
from support.serving import HI, Server, wait_for
from support.training import write_adapter
from trl.generation import vllm_client
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from samebits import LLM, SamplingParams
from samebits.client import UpdateClient

PROMPT = random_tokens(40)
SAMPLED = {"temperature": 0.7, "seed": 3, "max_tokens": 6, "logprobs": 0, "ignore_eos": True}
ENDLESS = SAMPLED | {"prompt": PROMPT, "max_tokens": 100_000, "return_token_ids": True}
KEY = "made-up"
OPTIONS = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
FLAGS = ["--logprobs-mode", "processed_logprobs", "--return-sampling-mask", "--enable-updates"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    return [write_model(x, seed=n, max_position_embeddings=200_000) for n, x in enumerate(folders)]


@pytest.fixture(scope="module")
def started(models):
    with Server(models[0], *FLAGS, "--admin-api-key", KEY) as server:
        assert server.fetch("/pause", {})[0] == 401 and server.fetch("/tokenizer_info")[0] == 200
        server.fetch = partial(server.fetch, **{"x-api-key": KEY})
        yield server


@pytest.fixture
def server(started, models):
    yield started
    for path in ("/resume", "/wake_up"):
        started.json(path, {})
    started.json("/update_weights", {"weight_dir": str(models[0])})


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as threads:
        yield threads


def expected(model, lora=None, **options):
    with LLM(model, **OPTIONS) as llm:
        params = SamplingParams(**SAMPLED | options)
        [output] = llm.generate(PROMPT, params, lora_request=lora, use_tqdm=False)
    [choice] = output.outputs
    return output.fingerprint, choice.token_ids, chosen_logprobs(choice.logprobs, choice.token_ids)


def served(server, model="m", **options):
    body = {"model": model, "token_ids": PROMPT, "sampling_params": SAMPLED | options}
    reply = server.json("/inference/v1/generate", body)
    [choice] = reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return reply["system_fingerprint"], choice["token_ids"], logprobs


@pytest.mark.full
def test_an_update_waits_for_what_runs_and_a_bad_one_changes_nothing(server, models, pool):
    status, _, text = server.fetch("/update_weights", {"weight_dir": str(models[1] / "no")})
    assert status == 400 and "not a folder" in text
    running = pool.submit(served, server, max_tokens=3000)
    wait_for(lambda: server.metric("num_requests_running"))
    reply = server.json("/update_weights_from_disk", {"model_path": str(models[1])})
    assert running.result() == expected(models[0], max_tokens=3000)
    assert served(server) == expected(models[1])
    assert reply["fingerprint"] == served(server)[0] == server.json("/server_info")["fingerprint"]


@pytest.mark.parametrize(
    ("stop", "probe", "start"),
    [
        ("/pause?mode=keep&clear_cache=false", "is_paused", "/resume"),
        ("/pause?mode=wait", "is_paused", "/resume"),
        ("/sleep?level=2", "is_sleeping", "/wake_up?tags=weights&tags=kv_cache"),
    ],
)
def test_requests_wait_through_a_pause_or_a_sleep(server, models, pool, stop, probe, start):
    server.json(stop, {})
    assert server.json(f"/{probe}") == {probe: True} and server.is_healthy()
    waiting = pool.submit(served, server)
    assert wait([waiting], 0.3).not_done
    server.json("/update_weights", {"weight_dir": str(models[1])})
    server.json(start, {})
    assert waiting.result() == expected(models[1]) and server.json(f"/{probe}") == {probe: False}


def test_a_pause_aborts_what_runs_even_behind_an_update(server, models, pool):
    running = pool.submit(server.fetch, "/v1/completions", ENDLESS)
    wait_for(lambda: server.metric("num_requests_running"))
    updating = pool.submit(server.json, "/update_weights", {"weight_dir": str(models[1])})
    assert wait([updating], 0.3).not_done
    server.json("/pause", {})
    status, _, text = running.result()
    [choice] = json.loads(text)["choices"]
    assert (status, choice["finish_reason"]) == (200, "abort") and updating.result()["success"]
    count, noise = len(choice["token_ids"]), {"noise_key": choice["noise_key"], "seed": None}
    found = (choice["segments"][0]["fingerprint"], choice["token_ids"])
    assert (*found, choice["logprobs"]["token_logprobs"]) == expected(
        models[0], max_tokens=count, **noise
    )


def test_a_pause_aborts_every_api_and_prompts_that_have_not_begun(server, pool):
    many = ENDLESS | {"prompt": [[5, 6]] * 300, "echo": True}
    chat = {"messages": HI, "max_tokens": 100_000, "ignore_eos": True}
    bodies = {"/v1/messages": chat, "/v1/responses": {"input": HI, "ignore_eos": True}}
    running = [pool.submit(server.json, *pair) for pair in bodies.items()]
    wait_for(lambda: server.metric("num_requests_running") == 2)
    running.append(pool.submit(server.json, "/v1/completions", many))
    wait_for(lambda: server.metric("num_requests_waiting"))
    server.json("/pause", {})
    message, response, completion = (x.result() for x in running)
    assert (message["stop_reason"], response["incomplete_details"]) == (
        "abort",
        {"reason": "abort"},
    )
    assert {x["finish_reason"] for x in completion["choices"]} == {"abort"}
    assert completion["choices"][299]["token_ids"] == []


def test_tensors_land_in_mid_answer(server, models, pool):
    running = pool.submit(server.json, "/v1/completions", ENDLESS)
    wait_for(lambda: server.metric("num_requests_running"))
    fingerprint = UpdateClient(server.url, KEY).update_weights(read_tensors(models[1]), "continue")
    assert served(server) == expected(models[1]) and fingerprint == expected(models[1])[0]
    server.json("/pause", {})
    segments = running.result()["choices"][0]["segments"]
    assert [x["fingerprint"] for x in segments] == [expected(x)[0] for x in models]


def test_tensors_that_are_not_whole_change_nothing(server, models):
    path, whole = "/update_weights_from_tensors", (models[1] / "model.safetensors").read_bytes()
    for declared in (len(whole), 2**40):
        with socket.create_connection(("127.0.0.1", server.port)) as sender:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\n"
            sender.sendall(f"{head}Content-Length: {declared}\r\n\r\n".encode() + whole[:9000])
            assert declared == len(whole) or b" 413 " in sender.recv(99)
    torch.save({"model.norm.weight": torch.ones(3)}, pickled := io.BytesIO())
    for body in (whole[:-1], pickled.getvalue(), b""):
        status, _, text = server.fetch(path, body)
        assert status == 400 and "not a whole safetensors file" in text
    assert served(server) == expected(models[0]) and "Traceback" not in server.log
    assert server.fetch(path, whole)[0] == 200 and served(server) == expected(models[1])


def test_adapters_are_loaded_replaced_and_unloaded(server, models, tmp_path):
    lora, body = write_adapter(tmp_path, models[0]), {"lora_name": "a", "lora_path": str(tmp_path)}
    assert server.fetch("/v1/load_lora_adapter", body)[0] == 200
    assert [(x.id, x.parent) for x in server.client.models.list()] == [("m", None), ("a", "m")]
    assert served(server, "a") == expected(models[0], lora)
    assert served(server) == expected(models[0])
    write_adapter(tmp_path, models[0], seed=1)
    for refused in (body, body | {"lora_name": "m"}, {"lora_name": "b", "lora_path": "/no/such"}):
        assert server.fetch("/v1/load_lora_adapter", refused)[0] == 400
    assert server.fetch("/v1/load_lora_adapter", body | {"load_inplace": True})[0] == 200
    assert served(server, "a") == expected(models[0], lora)
    statuses = [server.fetch("/v1/unload_lora_adapter", {"lora_name": "a"})[0] for _ in range(2)]
    assert statuses == [200, 404]
    assert server.fetch("/v1/completions", {"model": "a", "prompt": "a"})[0] == 404


def test_trls_client(server, models, monkeypatch):
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda *_, **__: True)
    client = vllm_client.VLLMClient(base_url=server.url)
    client.session.headers["x-api-key"] = KEY
    assert client.get_world_size() == 1
    assert OPTIONS.items() <= client.get_server_info()["model_config"].items()
    own = {"temperature": 0.7, "max_tokens": 6, "top_k": 5}
    own["generation_kwargs"] = {"seed": 3, "ignore_eos": True}
    _, tokens, logprobs = expected(models[0], top_k=5)
    for with_masks in (False, True):
        reply = client.generate([PROMPT, PROMPT[:3]], n=2, return_sampling_mask=with_masks, **own)
        assert len(reply["completion_ids"]) == 4 and reply["completion_ids"][0] == tokens
        assert reply["logprobs"][0] == [[logprob] for logprob in logprobs]
    assert [len(mask) for mask in reply["sampling_mask"][0]] == [5] * 6
    chatted = client.chat([HI], **own)
    assert chatted["logprobs"] == client.generate(chatted["prompt_ids"], **own)["logprobs"]
    scored = client.get_sequence_logprobs([PROMPT], [30], top_logprobs=2)
    assert len(scored["logprobs"][0]) == 10
    for cached in (32, 0):
        assert server.complete(PROMPT).usage.prompt_tokens_details.cached_tokens == cached
        client.reset_prefix_cache()


@pytest.mark.full
def test_the_routes_need_the_flag_and_the_key(models, tmp_path):
    lora = write_adapter(tmp_path, models[0])
    with Server(
        models[0], *FLAGS[:-1], "--enable-lora", "--lora-modules", f"a={tmp_path}"
    ) as plain:
        assert plain.fetch("/sleep", {})[0] == plain.fetch("/v1/load_lora_adapter", {})[0] == 404
        assert served(plain, "a") == expected(models[0], lora)
    with Server(models[0], *FLAGS) as keyless, pytest.raises(ValueError, match="--admin-api-key"):
        UpdateClient(keyless.url).update_weights({"model.norm.weight": torch.ones(10**7)})
    with Server(models[0], *FLAGS, "--api-key", "made-up") as guarded:
        for path in ("/update_weights", "/update_weights_from_tensors", "/pause", "/sleep"):
            assert guarded.fetch(path, {})[0] == 401
        assert guarded.fetch("/server_info")[0] == 401
        assert guarded.fetch("/pause", {}, Authorization="Bearer made-up")[0] == 200
    with Server(models[0], *FLAGS, "--api-key", "user", "--admin-api-key", KEY) as parted:
        paths = ("/tokenize", "/resume")
        for key, statuses in (("user", [200, 401]), (KEY, [200, 200])):
            asked = (parted.fetch(x, {"prompt": "a"}, **{"x-api-key": key}) for x in paths)
            assert [status for status, *_ in asked] == statuses


@pytest.mark.full
def test_a_batch_names_adapters_and_resumes(models, tmp_path):
    lora, out = write_adapter(tmp_path, models[0]), tmp_path / "out"
    body = SAMPLED | {"model": "a", "prompt": PROMPT, "return_token_ids": True}
    lines = [{"custom_id": name, "url": "/v1/completions", "body": body} for name in "xy"]
    for count in (1, 2):
        (tmp_path / "in").write_text("\n".join(map(json.dumps, lines[:count])))
        flags = ["-i", tmp_path / "in", "-o", out, "--lora-modules", f"a={tmp_path}"]
        assert samebits("run-batch", models[0], *flags).returncode == 0
    choices = [
        json.loads(x)["response"]["body"]["choices"][0] for x in out.read_text().splitlines()
    ]
    assert [choice["token_ids"] for choice in choices] == [expected(models[0], lora)[1]] * 2


def test_trls_asynchronous_trainer_asks_for_the_sampling_masks(server):
    async def check():
        async with aiohttp.ClientSession() as loop.session:
            await AsyncRolloutLoop._check_sampling_replay(loop)

    config = SimpleNamespace(temperature=0.7)
    loop = SimpleNamespace(config=config, sampling_replay=True, vllm_server_url=server.url)
    asyncio.run(check())
    assert loop.sampling_replay
