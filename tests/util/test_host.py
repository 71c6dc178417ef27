"""Containers, memory and other CPUs."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.checkpoints import write_model
from support.driving import greedy, random_tokens, run

from samebits import LLM
from samebits.util import host

GIB = 2**30
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own accounts")


def fake_root(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": membership, "proc/meminfo": f"MemAvailable: {64 * 2**20} kB"}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/unseen", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_cores_follow_the_mask_and_the_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert host.usable_cores(fake_root(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "gib"),
    [
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/a", {"a/memory.max": 4 * GIB, "a/memory.stat": f"anon {GIB}\nfile {GIB}"}, 3),
        ("4:memory:/a/b", {"memory/a/memory.limit_in_bytes": 2 * GIB}, 2),
    ],
)
def test_memory_follows_the_cgroup(tmp_path, membership, files, gib):
    assert host.free_memory(fake_root(tmp_path, membership, files)) == gib * GIB


def test_the_default_cache_fits_in_what_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: GIB)
    llm = LLM(write_model(tmp_path, max_position_embeddings=2**19))
    size = llm.engine.last_step.free_blocks * 16 * 2 * 2 * 2 * 24 * 2
    assert GIB // 4 < size < GIB // 2


@linux
def test_cache_memory_is_touched_only_as_it_is_used(llm, tiny):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    run(llm, random_tokens(100), greedy())  # loads the kernels
    before = resident()
    large = LLM(tiny, kv_cache_memory_bytes=GIB)
    run(large, random_tokens(100), greedy())
    assert resident() - before < GIB // 20


@linux
def test_one_setting_governs_the_threads_and_none_is_pinned(tiny):
    before = set(threading.enumerate())
    with LLM(tiny, threads=3) as llm:
        run(llm, "a", greedy())
        started = [x for x in set(threading.enumerate()) - before if "samebits" in x.name]
        assert [os.sched_getaffinity(x.native_id) for x in started] == [os.sched_getaffinity(0)] * 2
    assert not any(thread.is_alive() for thread in started)


SCRIPT = """
import json, sys
from samebits import LLM, SamplingParams
params = SamplingParams(seed=1, top_p=0.9, logprobs=3, prompt_logprobs=1, ignore_eos=True)
for model, options in json.loads(sys.argv[1]):
    [out] = LLM(model, **options).generate("The same bits, on any CPU at all. " * 3, params)
    print(out.prompt_logprobs, out.outputs)
"""
TARGETS = {
    "baseline": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"},
    "avx512 tiles": {},
}
# The tile shapes of AVX-512 in portable instructions, so that any CPU checks them.
WIDE_TILES = """
from samebits.backends.cpu import codegen, dots
real, asked = codegen.has_feature, set()
codegen.has_feature = lambda context, x: asked.add(x) or "avx512" in x or real(context, x)
del dots.PAIRS_OF_SHORTS[16], dots.PAIRS_OF_BYTES[16]
dots._Emitter._pin = lambda self, x: x
{script}
assert {{"avx512f", "avx512bw"}} <= asked
"""


@linux
@pytest.mark.parametrize("target", TARGETS)
def test_other_instruction_sets_give_the_same_bits(folders, tmp_path, target):
    if "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("needs an x86-64 CPU that can run both targets")
    halves = write_model(tmp_path, "qwen3", "float16")
    cases = [(str(folders["llama"]), {}), (str(halves), {})]
    cases += [(str(folders["huginn"]), {"kv_cache_dtype": "float32"})]
    cases += [(str(folders["llama"]), {"quantization": x}) for x in ("int8", "int4")]

    def start(code, environment):
        command = [sys.executable, "-c", code, json.dumps(cases)]
        return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE)

    code = SCRIPT if TARGETS[target] else WIDE_TILES.format(script=SCRIPT)
    apart = {"SAMEBITS_CACHE_DIR": str(tmp_path)}
    runs = [start(SCRIPT, {}), start(code, TARGETS[target] | apart)]
    native, other = (process.communicate()[0] for process in runs)
    assert native.count(b"CompletionOutput") == len(cases) and other == native
    assert not any(process.returncode for process in runs)


def test_kernels_are_kept_per_cpu_and_an_unwritable_folder_only_warns(tmp_path):
    code = "from samebits.backends.cpu.threads import Threads; Threads(1)"

    def start(**environment):
        options = {"env": os.environ | environment, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-c", code], check=True, **options).stderr

    start(SAMEBITS_CACHE_DIR=str(tmp_path))
    start(SAMEBITS_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")
    assert len(list(tmp_path.iterdir())) == len(list(tmp_path.rglob("*.nbc"))) == 2
    assert "SAMEBITS_CACHE_DIR" in start(SAMEBITS_CACHE_DIR=f"{os.devnull}/nowhere")
