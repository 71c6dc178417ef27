"""The promise across CPUs: code for other instruction sets gives the golden bits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.goldens import recorded

CASES = [
    ("llama", "bfloat16, plain, auto cache"),
    ("qwen3", "float16, plain, auto cache"),
    ("huginn", "float32, plain, float32 cache"),
    ("llama", "bfloat16, int8, auto cache"),
    ("llama", "bfloat16, int4, auto cache"),
    *(
        (family, "bfloat16, plain, auto cache")
        for family in ("gemma2", "gpt2", "gpt_oss", "qwen3_next")
    ),
]
SCRIPT = f"""
import json
from support.goldens import cases_of, compute
print(json.dumps([compute(family, cases_of(family)[name]) for family, name in {CASES}]))
"""
TARGETS = {
    "baseline": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"},
    "avx512 tiles": {},
}
# The tile shapes of AVX-512 in portable instructions, so that any CPU checks them.
WIDE_TILES = f"""
from samebits.backends.cpu.kernels import dots
from samebits.backends.cpu.runtime import codegen
real, asked = codegen.has_feature, set()
wide = {{"avx512f", "avx512bw"}}
codegen.has_feature = lambda context, x: asked.add(x) or x in wide or real(context, x)
del dots.PAIRS_OF_SHORTS[16], dots.PAIRS_OF_BYTES[16]
codegen.pin = lambda context, b, x: x
{SCRIPT}
assert wide <= asked
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of features")
@pytest.mark.parametrize("target", TARGETS)
def test_other_instruction_sets_give_the_golden_bits(tmp_path, target):
    features = Path("/proc/cpuinfo").read_text()
    if "avx2" not in features:
        pytest.skip("needs an x86-64 CPU that can run every target")
    if not TARGETS[target] and "avx512bw" in features:
        pytest.skip("every other test runs these tiles here")
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT if TARGETS[target] else WIDE_TILES],
        cwd=Path(__file__).parents[1],
        env=os.environ | TARGETS[target] | {"SAMEBITS_CACHE_DIR": str(tmp_path)},
    )
    assert json.loads(printed) == [recorded(family)[name] for family, name in CASES]
