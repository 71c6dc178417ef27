import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import cuda

if not cuda.INSTALLED:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    """The process that compiles for real GPUs, and its output."""
    log = tmp_path_factory.mktemp("compiler") / "log"
    command = [sys.executable, Path(__file__).with_name("compiling.py"), "80", "90"]
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    native = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=native, stdout=file, stderr=file) as process,
    ):
        yield process, log
        process.kill()


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    with cuda.device_or_interpreter():
        yield
