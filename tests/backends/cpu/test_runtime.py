"""Memory, threads and the kernel cache."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.driving import greedy, random_tokens, run

from samebits import LLM

GIB = 2**30
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own accounts")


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


@pytest.mark.slow
def test_kernels_are_kept_per_cpu_and_an_unwritable_folder_only_warns(tmp_path):
    code = "from samebits.backends.cpu.runtime.threads import Threads; Threads(1)"

    def start(**environment):
        options = {"env": os.environ | environment, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-c", code], check=True, **options).stderr

    start(SAMEBITS_CACHE_DIR=str(tmp_path))
    start(SAMEBITS_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")
    assert len(list(tmp_path.iterdir())) == len(list(tmp_path.rglob("*.nbc"))) == 2
    assert "SAMEBITS_CACHE_DIR" in start(SAMEBITS_CACHE_DIR=f"{os.devnull}/nowhere")
