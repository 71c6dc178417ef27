"""Every kernel compiles for sm_80 and sm_90, into code that can launch and keep the promise."""

import json
import re
from pathlib import Path

import pytest

from samebits.backends.cuda.kernels import matmul

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def printed(compiler):
    process, log = compiler
    assert process.wait() == 0, log.read_text()[-5000:]
    return [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]


@pytest.fixture(params=["sm_80", "sm_90"])
def binaries(request, printed):
    found = [x for x in printed if x["target"] == request.param]
    assert found
    return found


def test_every_kernel_compiles_in_every_type(binaries):
    sources = "".join(x.read_text() for x in Path(matmul.__file__).parents[1].rglob("*.py"))
    kernels = set(re.findall(r"^@kernel\ndef (\w+)", sources, re.M))
    of_logits = {x["kernel"] for x in binaries if x["kind"] == "logits"}
    assert len(kernels) > len(of_logits) > 0
    for kind in ("bfloat16", "float16", "float32"):
        assert {x["kernel"] for x in binaries if x["kind"] == kind} == kernels - of_logits


def test_every_binary_fits_shared_memory_and_hardly_spills(binaries):
    assert [x for x in binaries if x["spare_shared"] < 0] == []
    assert [x for x in binaries if x["spilled"] > 512 and x["kind"] != "float32"] == []


def test_only_a_float32_product_fuses_a_multiply_and_an_add(binaries):
    assert not any(x["fusion"] for x in binaries)
    fused = {(x["kind"], x["kernel"]) for x in binaries if x["fused"]}
    assert {x for x in fused if x[0] != "logits"} == {
        ("float32", "multiply"),
        ("float32", "attend_to_splits"),
        ("float32", "attend_to_list"),
        # Index keys are float32 beside any activations.
        *((kind, "score_pools") for kind in ("bfloat16", "float16", "float32")),
    }


def test_every_tile_sums_with_the_same_tensor_core_instruction(binaries):
    products = [x for x in binaries if (x["kind"], x["kernel"]) == ("bfloat16", "multiply")]
    assert {tuple(x["tile"]) for x in products} == {tile[:2] for tile in matmul.TILES}
    [instruction] = products[0]["products"]
    assert "f32.bf16.bf16" in instruction
    assert all(x["products"] == [instruction] for x in products)
    for quantized in (False, True):  # the width decides the order of K within an instruction
        assert len({tuple(x["k_widths"]) for x in products if x["quantized"] == quantized}) == 1


def test_no_addend_becomes_a_products_accumulator(binaries):
    """Which addend comes first depends on the batch, and a tensor core rounds in its own way."""
    assert any(x["model"] == "narrow" for x in binaries)
    assert [x for x in binaries if x["sums_into_a_loaded_value"]] == []


def test_float32_is_never_rounded_for_a_tensor_core(binaries):
    assert not any(x["products"] for x in binaries if x["kind"] == "float32")


def test_one_attention_binary_serves_every_batch_and_block_size(binaries):
    """It was launched for one row with blocks of 2, and for 2,048 rows with blocks of 16."""
    names = [x["kernel"] for x in binaries if (x["kind"], x["model"]) == ("bfloat16", "Llama")]
    assert [names.count(x) for x in ("normalise", "rotate", "attend_to_splits")] == [1, 1, 1]
