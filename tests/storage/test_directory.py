"""The disk tier's folder: its bounds, its index, and damage to either."""

import errno
import os
import random
import subprocess
import sys
import time

import pytest
from support.disk import PARAMS, PROMPT, cached, entries
from support.driving import (
    answer,
    greedy,
    random_tokens,
    run,
)
from support.schedules.driver import lone_engine
from support.serving import wait_for

from samebits import LLM
from samebits.storage import directory

BLOCK_BYTES = 16 + 4 * 2 * 2 * 2 * 24 * 2  # of the tiny Llama, with its checksum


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


WRITER = """
import os, random, sys
from samebits import LLM, SamplingParams
model, folder, room = sys.argv[1:]
for _ in sys.stdin:
    if os.fork() == 0:
        llm = LLM(model, kv_cache_dir=folder, kv_cache_dir_bytes=int(room), block_size=4, threads=1)
        os.write(1, b"%d\\n" % os.getpid())  # one write, or the two writers' lines could mix
        while True:
            prompt = [random.randrange(5, 17)] * 70
            llm.generate(prompt, SamplingParams(max_tokens=2), use_tqdm=False)
            llm.reset_prefix_cache()
"""


@pytest.mark.full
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


def test_the_index_keeps_its_total_through_writes_rewrites_and_evictions(tmp_path):
    folder, draws = directory.Directory(str(tmp_path), 2_000), random.Random(0)
    for _ in range(60):
        name = f"{draws.randrange(20):064x}"
        folder.write({name: memoryview(bytes(draws.randrange(100, 300)))})
        assert folder.bytes == sum(path.stat().st_size for path in entries(tmp_path)) <= 2_000
    assert 5 < len(entries(tmp_path)) < 20
