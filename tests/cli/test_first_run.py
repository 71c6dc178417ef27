"""What a newcomer waits for."""

import subprocess
import sys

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
    used = "_pack _transpose _work attend copy_rows embed linear norm plan_tiles rotate_and_cache"
    used += " sample"
    assert kernels == set(used.split()), result.stderr
    assert not {"torch", "transformers", "fastapi", "gguf"} & set(result.stderr.split())
