"""The disk tier. Every answer is compared with that of an engine that has no cache at all."""

import errno
import os
import random
import subprocess
import sys
import threading
import time

import pytest
from support.checkpoints import write_model
from support.driving import (
    answer,
    assert_nothing_leaked,
    greedy,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)
from support.images import picture, seeing
from support.schedules import lone_engine
from support.serving import HI, Server, wait_for
from support.training import write_adapter

from samebits import LLM
from samebits.storage import directory, disk

PROMPT, PARAMS = random_tokens(70), greedy(20)
KINDS = ["llama", "gemma4", "mistral_windowed", "gpt_oss", "qwen3_5", "lfm2", "ouro", "huginn"]
BLOCK_BYTES = 16 + 4 * 2 * 2 * 2 * 24 * 2  # of the tiny Llama, with its checksum


def cached(model, folder, prompt=PROMPT, params=PARAMS, lora=None, answering=None, **schedule):
    """The tokens that a new engine finds. `answering` has the options that change answers."""
    options = {"block_size": 4} | (answering or {}) | schedule
    with LLM(model, kv_cache_dir=folder, **options) as llm:
        poison_new_blocks(llm)
        output = run(llm, prompt, params, lora_request=lora)
        assert llm.engine.stats().disk_hits >= output.num_cached_tokens
        assert_nothing_leaked(llm)
    lone = lone_engine(model, **answering or {})
    assert answer(output) == answer(run(lone, prompt, params, lora_request=lora))
    return output.num_cached_tokens


def entries(folder):
    return sorted(path for path in folder.glob("*/*") if len(path.name) == 64)


@pytest.mark.parametrize("family", KINDS)
def test_a_restart_finds_the_prompt_and_the_next_turn(folders, family, tmp_path):
    model = folders[family]
    assert cached(model, tmp_path, max_num_batched_tokens=9) == 0
    assert cached(model, tmp_path, params=greedy(n=2, temperature=1, seed=0), threads=1) == 68
    said = run(lone_engine(model), PROMPT, PARAMS).outputs[0].token_ids
    drafts = {"method": "draft_model", "model": folders["lfm2"], "num_speculative_tokens": 3}
    assert cached(model, tmp_path, [*PROMPT, *said, 7], speculative_config=drafts) == 88
    parted = [cached(model, tmp_path, [*PROMPT[:41], *[last] * 30]) for last in (7, 8)]
    assert parted == [0 if family in ("qwen3_5", "lfm2") else 40, 40]


def test_early_exits_and_images_are_in_the_keys(folders, tmp_path):
    exits = greedy(20, exit_threshold=0.3)
    cached(folders["ouro"], tmp_path, params=exits)
    said = run(lone_engine(folders["ouro"]), PROMPT, exits).outputs[0].token_ids
    assert cached(folders["ouro"], tmp_path, PROMPT + said) == 68
    prompts = [seeing("idefics3", picture(40, 16, seed=seed), "What is it?") for seed in (0, 1, 0)]
    first, other, again = (cached(folders["idefics3"], tmp_path, prompt) for prompt in prompts)
    assert first == 0 and other < 30 < again


def test_only_what_decides_a_block_keeps_engines_apart(folders, tiny, tmp_path):
    cached(tiny, tmp_path)
    assert (
        cached(tiny, tmp_path, answering={"max_model_len": 100, "chat_template": "{{ 1 }}"}) == 68
    )
    for options in ({"quantization": "int8"}, {"kv_cache_dtype": "float32"}, {"block_size": 8}):
        assert cached(tiny, tmp_path, answering=options) == 0
    assert cached(folders["stranger"], tmp_path / "other") == 0
    assert cached(tiny, tmp_path, lora=write_adapter(tmp_path / "lora", tiny)) == 0
    salted = [cached(tiny, tmp_path, ids(PROMPT) | {"cache_salt": salt}) for salt in "aba"]
    assert salted == [0, 0, 68]
    lengths = [{"max_model_len": length} for length in (16, 17, 99)]  # LongRoPE changes past 16
    found = [cached(folders["phi3"], tmp_path, PROMPT[:9], greedy(2), answering=x) for x in lengths]
    assert found == [0, 0, 8]


def test_an_update_changes_what_is_found(folders, tiny, tmp_path):
    with LLM(tiny, kv_cache_dir=tmp_path, block_size=4) as llm:
        for model, hit in ((tiny, 0), (folders["stranger"], 0), (tiny, 68)):
            llm.update_weights(model)
            llm.engine.parts.offload.disk.writer.flush()
            output = run(llm, PROMPT, PARAMS)
            assert output.num_cached_tokens == hit
            assert answer(output) == answer(run(lone_engine(model), PROMPT, PARAMS))


def test_a_shared_prefix_is_read_once_and_each_prompt_is_looked_up(tiny, tmp_path):
    other = random_tokens(30, seed=1)
    for prompt in (PROMPT, other):
        cached(tiny, tmp_path, prompt)
    prompts = [[*PROMPT[:41], last] for last in range(5, 11)] + [other]
    with LLM(tiny, kv_cache_dir=tmp_path, block_size=4) as llm:
        outputs = llm.generate(prompts, PARAMS, use_tqdm=False)
        assert llm.engine.stats().disk_hits == 40 + 28
    assert [output.num_cached_tokens for output in outputs] == [40] * 6 + [28]
    assert list(map(answer, outputs)) == [
        answer(run(lone_engine(tiny), x, PARAMS)) for x in prompts
    ]


def test_it_is_bounded_and_private_and_keeps_what_was_used_last(tiny, tmp_path):
    def ask(seed):
        found = cached(tiny, tmp_path, random_tokens(41, seed), greedy(1), kv_cache_dir_bytes=room)
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= room
        return found

    room = 25 * BLOCK_BYTES
    assert [ask(seed) for seed in (1, 2, 1, 3, 1, 2)] == [0, 0, 40, 0, 40, 20]
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("damage", ["cut", "flipped", "foreign", "a folder", "gone"])
def test_a_damaged_entry_is_a_miss(tiny, tmp_path, damage):
    cached(tiny, tmp_path, PROMPT[:21], greedy(1))
    sound = entries(tmp_path)
    cached(tiny, tmp_path, PROMPT[:25], greedy(1))
    [path] = set(entries(tmp_path)) - set(sound)
    cached(tiny, tmp_path)
    data = path.read_bytes()
    path.unlink()
    if damage == "a folder":
        path.mkdir()
    elif damage != "gone":
        changed = {"cut": data[:-1], "flipped": data[:-1] + bytes([data[-1] ^ 1])}
        path.write_bytes(changed.get(damage) or sound[0].read_bytes())
    assert [cached(tiny, tmp_path) for _ in range(2)] == [20, 20 if damage == "a folder" else 68]


def test_a_full_disk_is_one_warning(tiny, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(directory, "_privately", full)
    assert cached(tiny, tmp_path) == 0
    assert caplog.text.count("No space left") == 1 and not entries(tmp_path)


def test_a_late_read_is_computed(tiny, tmp_path, monkeypatch):
    cached(tiny, tmp_path)
    over = threading.Event()
    monkeypatch.setattr(disk, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(directory.Directory, "read", lambda *_: not over.wait(60))
    assert cached(tiny, tmp_path) == 0
    over.set()


def test_a_request_that_is_overtaken_during_its_read_keeps_the_hit(tiny, tmp_path, monkeypatch):
    prompts = {"patient": PROMPT, "urgent": PROMPT[::-1]}
    for prompt in prompts.values():
        cached(tiny, tmp_path, prompt)
    may_read, read = threading.Event(), directory.Directory.read
    monkeypatch.setattr(directory.Directory, "read", lambda *x: may_read.wait() and read(*x))
    options = {"scheduling_policy": "priority", "preemption_mode": "swap", "max_num_seqs": 3}
    with LLM(tiny, kv_cache_dir=tmp_path, block_size=4, **options) as llm:
        engine, outputs = llm.engine, {}

        def step():
            outputs.update({output.request_id: output for output in engine.step()})

        engine.add_request("running", ids([5]), PARAMS, priority=1)
        step()
        for name, priority in (("patient", 2), ("urgent", 1)):
            engine.add_request(name, ids(prompts[name]), PARAMS, priority=priority)
            step()
        may_read.set()
        while "patient" not in outputs:
            wait_for(
                lambda: all(x.future.done() for x in engine.parts.offload.disk._reads.values())
            )
            step()
        engine.add_request("preempting", ids([6]), PARAMS, priority=0)
        step()
        assert engine.stats().swap_bytes > 0
        while engine.has_unfinished_requests():
            step()
        assert engine.stats().swap_bytes == 0
    for name, prompt in prompts.items():
        assert outputs[name].num_cached_tokens == 68
        assert answer(outputs[name]) == answer(run(lone_engine(tiny), prompt, PARAMS))


def test_options_that_cannot_work(tiny, tmp_path):
    with pytest.raises(ValueError, match="kv_cache_dir cannot be used"):
        LLM(tiny, kv_cache_dir=tiny / "config.json")
    with pytest.raises(ValueError, match="enable_prefix_caching"):
        LLM(tiny, kv_cache_dir=tmp_path, enable_prefix_caching=False)


WRITER = """
import os, random, sys
from samebits import LLM, SamplingParams
model, folder, room = sys.argv[1:]
for _ in sys.stdin:
    if os.fork() == 0:
        llm = LLM(model, kv_cache_dir=folder, kv_cache_dir_bytes=int(room), block_size=4, threads=1)
        print(os.getpid(), flush=True)
        while True:
            prompt = [random.randrange(5, 17)] * 70
            llm.generate(prompt, SamplingParams(max_tokens=2), use_tqdm=False)
            llm.reset_prefix_cache()
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_writers_are_killed_and_files_are_damaged(folders, family, tmp_path):
    chance, room, hits = random.Random(0), 100 * BLOCK_BYTES * (1 if family == "llama" else 8), 0
    command = [sys.executable, "-c", WRITER, folders[family], tmp_path, str(room)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as parent:
        for _ in range(4):
            parent.stdin.write(b"\n\n")  # two at once
            pids = [int(parent.stdout.readline()) for _ in range(2)]
            try:
                wait_for(lambda: entries(tmp_path))
                time.sleep(chance.uniform(0.1, 0.5))
            finally:
                for pid in pids:
                    os.kill(pid, 9)
            time.sleep(0.05)
            index = tmp_path / "samebits-kv-1" / "index.sqlite"
            for path in [index, *chance.sample(entries(tmp_path), 3)]:
                with path.open("r+b") as file:
                    file.seek(chance.randrange(path.stat().st_size + 1))
                    file.truncate() if chance.random() < 0.5 else file.write(chance.randbytes(500))
            prompts = [[token] * 70 for token in range(5, 17)]
            with LLM(
                folders[family], kv_cache_dir=tmp_path, kv_cache_dir_bytes=room, block_size=4
            ) as llm:
                outputs = llm.generate(prompts, PARAMS, use_tqdm=False)
                hits += llm.engine.stats().disk_hits
            for output, prompt in zip(outputs, prompts, strict=True):
                assert answer(output) == answer(run(lone_engine(folders[family]), prompt, PARAMS))
    assert hits and sum(path.stat().st_size for path in entries(tmp_path)) <= room


@pytest.mark.slow
def test_a_seeded_episode_repeats_across_a_restart_and_beside_load(tmp_path):
    """The template prints call ids, so other ids would give other answers."""
    model = write_model(tmp_path / "model", max_position_embeddings=200_000)
    (model / "chat_template.jinja").write_text("<tool_call>{{ tools }}{{ messages }}")
    schema = {
        "properties": {"a": {"enum": [1, 2, 3]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    own = {"tools": tools, "tool_choice": tools[0], "temperature": 1, "logprobs": True}

    def episode(server):
        messages, turns = list(HI), []
        for _ in range(3):
            turns.append(server.chat(messages, **own).choices[0])
            result = {
                "role": "tool",
                "tool_call_id": turns[-1].message.tool_calls[0].id,
                "content": "ok",
            }
            messages += [turns[-1].message.to_dict(), result]
        return turns

    flags = ["--seed", 1, "--kv-cache-dir", tmp_path / "kv", "--kv-cache-dir-bytes", "1G"]
    with Server(model, *flags) as server:  # SIGTERM ends it
        first = episode(server)
        assert server.metric("disk_cache_hits_total") == 0 < server.metric("disk_cache_bytes")
    with Server(model, *flags, "--max-num-batched-tokens", 32) as server:
        with server.send(
            "/v1/completions", {"prompt": [5], "max_tokens": 99_999, "ignore_eos": True}
        ):
            assert episode(server) == first
        assert server.metric("disk_cache_hits_total") > 400


def test_the_index_keeps_its_total_through_writes_rewrites_and_evictions(tmp_path):
    folder, draws = directory.Directory(str(tmp_path), 2_000), random.Random(0)
    for _ in range(60):
        name = f"{draws.randrange(20):064x}"
        folder.write({name: memoryview(bytes(draws.randrange(100, 300)))})
        assert folder.bytes == sum(path.stat().st_size for path in entries(tmp_path)) <= 2_000
    assert 5 < len(entries(tmp_path)) < 20
