"""The routes of --enable-updates, against the library."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import aiohttp
import pytest
from support.checkpoints import write_model
from support.commands import samebits
from support.driving import chosen_logprobs, random_tokens
from support.serving import HI, Server, wait_for
from support.training import write_adapter
from trl.generation import vllm_client
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from samebits import LLM, SamplingParams

PROMPT = random_tokens(40)
SAMPLED = {"temperature": 0.7, "seed": 3, "max_tokens": 6, "logprobs": 0, "ignore_eos": True}
ENDLESS = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True}
OPTIONS = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
FLAGS = ["--logprobs-mode", "processed_logprobs", "--return-sampling-mask", "--enable-updates"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    return [write_model(x, seed=n, max_position_embeddings=200_000) for n, x in enumerate(folders)]


@pytest.fixture(scope="module")
def started(models):
    with Server(models[0], *FLAGS) as server:
        yield server


@pytest.fixture
def server(started, models):
    yield started
    for path in ("/resume", "/wake_up"):
        started.json(path, {})
    started.json("/update_weights", {"weight_dir": str(models[0])})


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as threads:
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
    assert status == 503 and "aborted" in text and updating.result()["success"]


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
    with Server(models[0], *FLAGS, "--api-key", "made-up") as guarded:
        for path in ("/update_weights", "/pause", "/sleep", "/v1/load_lora_adapter"):
            assert guarded.fetch(path, {})[0] == 401
        assert guarded.fetch("/server_info")[0] == 401
        assert guarded.fetch("/pause", {}, Authorization="Bearer made-up")[0] == 200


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
