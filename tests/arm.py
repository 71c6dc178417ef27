"""Checks Arm's bits against the goldens. `make arm-check` runs it under QEMU."""

import platform
import sys

from support.formats import VARIED, product_digest, recorded_products
from support.goldens import cases_of, compute, recorded

from samebits.backends.blocks import OWN_FORMATS
from samebits.backends.cpu.instructions import FUSED, for_few_rows

CASES = [
    ("llama", "bfloat16, plain, auto cache"),
    ("llama", "bfloat16, int4, auto cache"),
    ("qwen3", "float16, plain, float32 cache"),
    ("gpt_oss", "bfloat16, int8, auto cache"),
    ("qwen3_next", "float32, plain, float32 cache"),
]

if __name__ == "__main__":
    assert platform.machine() == "aarch64"
    assert for_few_rows(OWN_FORMATS[4]) == FUSED, "the dot-product instruction is not in use"
    agreeing = {name: product_digest(name) == recorded_products()[name] for name in VARIED}
    for family, name in CASES:
        agreeing[f"{family}, {name}"] = (
            compute(family, cases_of(family)[name]) == recorded(family)[name]
        )
    for name, agrees in agreeing.items():
        print(f"{name}: {'the golden bits' if agrees else 'OTHER BITS'}")
    sys.exit(0 if all(agreeing.values()) else 1)
