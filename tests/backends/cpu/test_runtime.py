"""Memory and threads."""

import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.driving import greedy, random_tokens, run

from samebits import LLM
from samebits.backends.cpu.kernels import rowwise
from samebits.backends.cpu.runtime.program import run_once
from samebits.worker.watchdog import CountsTasks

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


def test_finished_tasks_are_counted_for_the_watchdog(llm):
    backend = llm.engine.parts.executor.runner.backend
    assert isinstance(backend, CountsTasks)
    before, row, indices = backend.tasks_done(), np.zeros(1, np.float32), np.zeros(1, np.int32)
    run_once(backend._threads, rowwise.copy_rows, 7, 0, False, indices, row, 0, 0, row, 0)
    assert backend.tasks_done() == before + 7
