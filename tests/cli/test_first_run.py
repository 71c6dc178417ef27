"""What a newcomer waits for."""

import subprocess
import sys

import pytest

from samebits import LLM, SamplingParams

KERNELS = """
import sys
from samebits import LLM
from samebits.backends.cpu.runtime.kernel_cache import KernelFile

load = KernelFile.load_overload
KernelFile.load_overload = lambda own, *given: print(own._path.name) or load(own, *given)
LLM(sys.argv[1]).generate("Hello")
print(*sys.modules, file=sys.stderr)
"""


def test_a_llama_compiles_only_what_it_uses_and_imports_no_pytorch(tiny):
    result = subprocess.run([sys.executable, "-c", KERNELS, tiny], capture_output=True, text=True)
    kernels = {name.partition("-")[0] for name in result.stdout.split()}
    used = "_pack _transpose _work attend copy_rows embed linear norm rotate_and_cache sample"
    assert kernels == set(used.split()), result.stderr
    assert not {"torch", "transformers", "fastapi", "gguf"} & set(result.stderr.split())


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "samebits", "--help"]
    imported = set(subprocess.run(command, capture_output=True, text=True).stderr.split())
    assert "cyclopts" in imported and not {"numpy", "pydantic", "fastapi", "jinja2"} & imported


def resident_bytes(array):
    """Of the mapping that holds it."""
    with open("/proc/self/smaps") as lines:
        for line in lines:
            first, *others = line.split()
            if not first.endswith(":"):
                start, stop = (int(address, 16) for address in first.split("-"))
            elif first == "Rss:" and start <= array.ctypes.data < stop:
                return 1024 * int(others[0])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_cache_takes_memory_only_as_it_fills(tiny, caplog):
    with caplog.at_level("INFO"), LLM(tiny, kv_cache_memory_bytes=1 << 30) as llm:
        [cache] = llm.engine.parts.executor.runner.caches.kv.values()
        before = resident_bytes(cache.keys)
        llm.generate([5] * 400, SamplingParams(max_tokens=1))
        assert before < resident_bytes(cache.keys) < cache.keys.nbytes // 10
    assert "1.00 GiB, which it takes only as it fills" in caplog.text
