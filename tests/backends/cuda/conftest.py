"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from samebits.backends.cuda.runtime import probe

INSTALLED = all(importlib.util.find_spec(name) for name in probe.OLDEST)

if INSTALLED:
    import torch

    INTERPRET = probe.interpreting() or not torch.cuda.is_available()
    # Kernels read the variable as they are defined. Other folders' tests never see it.
    with pytest.MonkeyPatch.context() as importing:
        importing.setenv("TRITON_INTERPRET", str(int(INTERPRET)))
        importlib.import_module("samebits.backends.cuda.backend")
else:
    collect_ignore_glob = ["test_*.py"]  # Triton is published for Linux alone


@pytest.fixture(scope="session", autouse=True)
def compiler(request, tmp_path_factory):
    """The process that compiles for real GPUs, and its output. It works while other tests run."""
    if not any("printed" in item.fixturenames for item in request.session.items):
        yield None
        return
    log = tmp_path_factory.mktemp("compiler") / "log"
    command = [sys.executable, Path(__file__).with_name("compiling.py"), "80", "90"]
    native = os.environ | {"TRITON_INTERPRET": "0"}
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=native, stdout=file, stderr=file) as process,
    ):
        yield process, log
        process.kill()


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    if not INTERPRET:
        yield
        return
    import shortcuts

    with pytest.MonkeyPatch.context() as patch, shortcuts.taken():
        patch.setenv("TRITON_INTERPRET", "1")
        yield
