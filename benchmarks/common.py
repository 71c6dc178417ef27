"""What the benchmarks share."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from samebits.backends.cpu.backend import CpuBackend
from samebits.checkpoints.opening import open_checkpoint
from samebits.config import EngineConfig
from samebits.loading.model import open_model

HERE = Path(__file__).parent
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
SAMEBITS = [sys.executable, "-m", "samebits"]
GGUF_TYPES = {"16-bit": "f16", "int8": "q8_0", "int4": "q4_0"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "samebits-benchmarks"

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def output_of(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def json_of(*command):
    return json.loads(output_of(*command).splitlines()[-1])


def alternate(contestants, rounds):
    """Each contestant's results. They take turns, because a shared machine's speed drifts."""
    results = defaultdict(list)
    for turn in range(rounds):
        for name, measure in list(contestants.items())[:: -1 if turn % 2 else 1]:
            results[name].append(measure())
    return results


def ratio(these, those):
    """The median of the rounds' own ratios."""
    return statistics.median(a / b for a, b in zip(these, those, strict=True))


def seconds_of(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def memory_of(pid="self", field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def quantization(precision):
    return None if precision == "16-bit" else precision


def weight_bytes(model, precision="16-bit"):
    config = EngineConfig(quantization=quantization(precision))
    return open_model(open_checkpoint(model), CpuBackend(1), config).bytes


def gguf(python, model, precision):
    """The model in the peers' format, converted once."""
    path = CACHE / f"{model.split('/')[-1]}-{GGUF_TYPES[precision]}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        output_of(python, HERE / "peers/to_gguf.py", model, GGUF_TYPES[precision], partial)
        partial.rename(path)
    return path


def vllm_dtype():
    """vLLM's fastest type on this CPU."""
    return "bfloat16" if "bf16" in Path("/proc/cpuinfo").read_text() else "float32"


def vllm_python(python, threads):
    """The command that starts the Python of vLLM's environment, with its advised settings."""
    settings = {
        "PEER_DTYPE": vllm_dtype(),
        "LD_PRELOAD": Path(python).parents[1] / "lib/libiomp5.so",
        "VLLM_CPU_KVCACHE_SPACE": 3,
        "VLLM_CPU_OMP_THREADS_BIND": f"0-{threads - 1}",
        "VLLM_NO_USAGE_STATS": 1,
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    }
    return ["env", *(f"{name}={value}" for name, value in settings.items()), python]


@contextlib.contextmanager
def serving(model, *flags):
    """A server on loopback. Gives its URL, its process and the path of its log."""
    with tempfile.NamedTemporaryFile() as file:
        command, log = [*SAMEBITS, "serve", model, "--port", 0, *flags], Path(file.name)
        process = subprocess.Popen(list(map(str, command)), stderr=file)
        try:
            while not (found := re.search(r"Serving .* at (\S+)", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield found[1], process, log
        finally:
            process.terminate()
            process.wait()
