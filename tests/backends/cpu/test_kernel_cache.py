"""Whatever happens to the kept kernels costs a compile and nothing more."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from samebits.backends.cpu.runtime import kernel_cache
from samebits.backends.cpu.runtime.jit import compiled


def double(x):
    x[0] *= 2


def triple(x):
    x[0] *= 3


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_folder", lambda: tmp_path)
    return tmp_path


def start(function=double):
    """Compile or load a kernel as a new process would.

    Returns its result for 21, and whether it was loaded.
    """
    kernel, x = compiled.__wrapped__(function, ("int64",)), np.array([21])
    kernel.ctypes(x.ctypes.data_as(kernel.ctypes.argtypes[0]))
    return x[0], bool(kernel.cache_hits)


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_kernel_is_compiled_again_and_replaced(folder, caplog, damage):
    assert [start(), start()] == [(42, False), (42, True)]
    [file] = folder.iterdir()
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [start(), start()] == [(42, False), (42, True)]
    assert caplog.text.count("is damaged") == 1


def test_one_kernel_is_not_taken_for_another(folder):
    start(double), start(triple)
    doubling, tripling = sorted(folder.iterdir())
    tripling.replace(doubling)
    assert start(double) == (42, False)


def test_a_full_disk_warns_once_and_is_left_as_it_was(folder, caplog, monkeypatch):
    def write_some(path, data):
        path.write_text("some")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_some)
    assert [start(double), start(triple)] == [(42, False), (63, False)]
    assert caplog.text.count("No space left") == 1 and not any(folder.iterdir())


def test_a_file_that_can_be_neither_read_nor_replaced_only_warns(folder, caplog):
    start()
    [file] = folder.iterdir()
    file.unlink(), file.mkdir()
    assert start() == (42, False) and "SAMEBITS_CACHE_DIR" in caplog.text


@pytest.mark.slow
@pytest.mark.full
def test_kernels_are_kept_per_cpu_and_an_unwritable_folder_only_warns(tmp_path):
    code = "from samebits.backends.cpu.runtime.threads import Threads; Threads(1)"

    def run(**environment):
        options = {"env": os.environ | environment, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-c", code], check=True, **options).stderr

    run(SAMEBITS_CACHE_DIR=str(tmp_path))
    run(SAMEBITS_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")
    assert len(list(tmp_path.iterdir())) == len(list(tmp_path.rglob("*.kernel"))) == 2
    assert "SAMEBITS_CACHE_DIR" in run(SAMEBITS_CACHE_DIR=f"{os.devnull}/nowhere")
