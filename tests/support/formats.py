"""A product in each format of quantised weights, and the digest of its bits."""

import hashlib
import json

import numpy as np

from samebits.backends.blocks import (
    FACTORS,
    FLOAT8,
    INT8,
    BlockFormat,
    Blocks,
    common_format,
    nvfp4_format,
)
from samebits.backends.specs import MatrixSpec
from samebits.checkpoints.gguf.block_types import COMPACT

from .checkpoints import DATA
from .ops import cpu_bench

ROWS, OUTPUTS, INPUTS = 7, 70, 512
FORMATS = {name: kind.format for name, kind in COMPACT.items()} | {"NVFP4": nvfp4_format(256)}
FORMATS |= {
    "Q4_K with Q6_K": common_format([FORMATS["Q4_K"], FORMATS["Q6_K"]]),
    "AWQ": BlockFormat(bits=4, zero=8, span=32, offsets=True, offset_steps=True),
    "FP8": BlockFormat(bits=8, table="float8", scale_type="bfloat16", span=64),
}
BASIC = [name for name, form in FORMATS.items() if form.is_basic]
# Between them, these have each part of the kernels.
VARIED = ("Q4_K with Q6_K", "MXFP4", "FP8", "Q2_K", "IQ4_XS", "IQ2_XS")
# Each format's kernels take seconds to compile, so `make test` leaves the others out.
COMMON = ("Q8_0", "Q4_K", "Q2_K", "IQ2_XS")


def recorded_products():
    """Lines are added to that file, and never changed."""
    return json.loads((DATA / "products.json").read_text())


def random_blocks(name, random, outputs=OUTPUTS, inputs=INPUTS):
    form = FORMATS[name]
    if grid := form.grid:
        codes = random.integers(0, len(grid.codes), (outputs, inputs // grid.run), np.uint16)
    else:
        codes = random.integers(0, 2**form.bits, (outputs, inputs), np.uint8)
    factors = {}
    if grid and grid.has_signs:
        factors["signs"] = random.integers(0, 256, (outputs, inputs // 8), np.uint8)
    for factor in filter(form.has, FACTORS):
        whole = random.integers(-128, 128, (outputs, inputs // form.shared_by(factor)), np.int8)
        factors[factor] = whole if "steps" in factor else (whole / 1001).astype(form.scale_type)
        if "steps" in factor and form.steps == "float8":
            factors[factor] = (whole & 0x77).view(FLOAT8)
        elif "steps" in factor and form.steps != INT8:
            factors[factor] = np.array(form.steps, np.int8)[whole % len(form.steps)]
    return Blocks(format=form, codes=codes & 0xF7 if name == "FP8" else codes, **factors)


def product_digest(name, times=1):
    """`times` repeats the rows, so that they make a taller tile."""
    form, random, bench = FORMATS[name], np.random.default_rng(0), cpu_bench()
    blocks = random_blocks(name, random)
    spec = MatrixSpec(outputs=OUTPUTS, inputs=INPUTS, dtype=np.dtype("f"), stored=form)
    matrix = bench.backend.matrix(spec, [blocks], None)
    x = random.integers(-(10**6), 10**6, (ROWS, INPUTS)) / 10**6
    stage = bench.stage(lambda ops, x: ops.linear(x, matrix), INPUTS)
    found = np.vstack([stage(np.tile(x, (times, 1)))[-ROWS:], stage(x[:1]), stage(x[:2])])
    exact = x @ blocks.widen().T
    assert abs(found[:ROWS] - exact).max() < 0.02 * abs(exact).max()
    return hashlib.sha256(found.tobytes()).hexdigest()[:16]
