"""The promise across CPUs: code for other instruction sets gives the golden bits."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from support.formats import VARIED, recorded_products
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
from support.formats import product_digest
found = [compute(family, cases_of(family)[name]) for family, name in {CASES}]
print(json.dumps([*found, *map(product_digest, {VARIED})]))
"""
TARGETS = {
    "baseline": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"},
    "avx512 tiles": {},
}
# The tile shapes of AVX-512 in portable instructions, so that any CPU checks them.
WIDE_TILES = f"""
from unittest import mock
from samebits.backends.cpu.kernels import dots
from samebits.backends.cpu.runtime import codegen
real, asked = codegen.has_feature, set()
wide = {{"avx512f", "avx512bw"}}
codegen.has_feature = lambda context, x: asked.add(x) or x in wide or real(context, x)
del dots.PAIRS_OF_SHORTS[16], dots.PAIRS_OF_BYTES[16]
codegen.pin = lambda context, b, x: x
look_up = codegen.look_up
def narrow_look_up(*arguments):
    with mock.patch.object(codegen, "has_feature", real):
        return look_up(*arguments)
codegen.look_up = narrow_look_up
{SCRIPT}
assert wide <= asked
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of features")
@pytest.mark.parametrize("target", TARGETS)
def test_other_instruction_sets_give_the_golden_bits(tmp_path, target):
    features = Path("/proc/cpuinfo").read_text()
    if "avx2" not in features:
        pytest.skip("needs an x86-64 CPU that can run every target")
    if target == ("avx512 tiles" if "avx512bw" in features else "avx2"):
        pytest.skip("every other test runs these tiles here")
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT if TARGETS[target] else WIDE_TILES],
        cwd=Path(__file__).parents[1],
        env=os.environ | TARGETS[target] | {"SAMEBITS_CACHE_DIR": str(tmp_path)},
    )
    goldens = [recorded(family)[name] for family, name in CASES]
    assert json.loads(printed) == [*goldens, *map(recorded_products().get, VARIED)]


# VNNI's instruction, in others that any AVX2 has.
EMULATED = """
from samebits.backends.cpu import instructions
from samebits.backends.cpu.kernels import dots
from samebits.backends.cpu.runtime import codegen as g
from support.formats import FORMATS, product_digest
real = g.call
def call(b, name, returns, *arguments):
    if name != "fused":
        return real(b, name, returns, *arguments)
    total, *operands = arguments
    wide = g.ir.VectorType(g.I32, operands[0].type.count)
    products = b.mul(b.zext(operands[0], wide), b.sext(operands[1], wide))
    for i in range(TERMS):
        total = b.add(total, g.pick(b, products, products, range(i, wide.count, 4)))
    return total
g.call, dots.fused_instruction = call, lambda context, form: "fused"
print(instructions.for_few_rows(FORMATS["Q4_1"]) == instructions.FUSED, product_digest("Q4_1"))
"""


@pytest.mark.full
@pytest.mark.parametrize(("terms", "trusted"), [(4, True), (3, False)])
def test_a_fused_instruction_is_used_only_if_its_sums_agree(tmp_path, terms, trusted):
    result = subprocess.run(
        [sys.executable, "-c", EMULATED.replace("TERMS", str(terms))],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"SAMEBITS_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == [str(trusted), recorded_products()["Q4_1"]]
    assert ("are not used" in result.stderr) != trusted


# It is compiled, and cannot be run.
ASSEMBLED = """
from samebits.backends.blocks import OWN_FORMATS
from samebits.backends.cpu import instructions
from samebits.backends.cpu.runtime import program
real = program.compiled
program.compiled = lambda *x: print(real(*x)._library.get_asm_str()) or real(*x)
instructions.Threads = lambda count: None
for form in OWN_FORMATS.values():
    instructions.trial_program(instructions.CHOICE, form)
"""
AVX512 = "+avx512f,+avx512bw,+avx512vnni"


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86-64")
@pytest.mark.parametrize(
    ("cpu", "features", "choice", "expected"),
    [
        ("alderlake", "+avxvnni", "FUSED", "vpdpbusd vpdpwssd"),
        ("icelake-server", AVX512, "FUSED", "vpdpbusd vpdpwssd"),
        ("sapphirerapids", f"{AVX512},+amx-tile,+amx-int8", "TILED", "tdpbusd tdpbssd"),
    ],
)
def test_instructions_are_compiled_where_a_cpu_has_them(tmp_path, cpu, features, choice, expected):
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": f"+avx2,+fma,+f16c,{features}"}
    environment = os.environ | target | {"SAMEBITS_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", ASSEMBLED.replace("CHOICE", choice)]
    code = subprocess.check_output(command, env=environment, text=True)
    assert all(instruction in code for instruction in expected.split())


# The tile instructions are emulated.
WITH_TILES = """
from samebits.backends.cpu import instructions
from support import tiles
from support.formats import FORMATS, product_digest
tiles.emulate(TERMS)
for name in NAMES:
    print(product_digest(name, times=3), instructions.for_many_rows.cache_info().misses)
    print(instructions.for_many_rows(FORMATS[name]) == instructions.TILED)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("terms", "names"), [(4, ["Q8_0", "Q4_0", "Q4_K with Q6_K", "Q2_K", "IQ4_XS"]), (3, ["Q4_0"])]
)
def test_tiles_give_the_golden_bits_or_are_not_used(tmp_path, terms, names):
    script = WITH_TILES.replace("TERMS", str(terms)).replace("NAMES", str(names))
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"SAMEBITS_CACHE_DIR": str(tmp_path)},
        text=True,
    )
    expected = [f"{recorded_products()[x]} {i}\n{terms == 4}\n" for i, x in enumerate(names, 1)]
    assert printed == "".join(expected)
