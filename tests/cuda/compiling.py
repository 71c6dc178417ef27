"""Compiles, for a GPU that is not there, whatever the back end would launch on it.

Run as `python compiling.py 80 90`, without TRITON_INTERPRET. Prints a line of JSON a binary.
Arguments go through Triton's own dispatch, so these are the binaries that a real run would get.
"""

import contextlib
import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from samebits.backends.base import EDIT, Batch, CacheSpec, Draw
from samebits.backends.cuda.backend import CudaBackend
from samebits.backends.cuda.device import OPTIONS, Device
from samebits.backends.cuda.matmul import Weight

# Processors, and the shared memory of one program: an A100, an A10 and an H100.
CHIPS = {80: (108, 163 << 10), 86: (72, 99 << 10), 90: (132, 227 << 10)}
HIDDEN, HEADS, DIM, VOCAB = 2048, 16, 128, 49152  # as in Ouro-1.4B


class Compiler(Device):
    place = torch.device("cpu")

    def __init__(self, capability):
        self.architecture, self.binaries = f"sm_{capability}", {}
        self.processors, self.shared_bytes = CHIPS[capability]
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
        )
        triton.runtime.driver.set_active(driver)

    def launch(self, kernel, grid, *arguments, **named):
        assert min(grid) > 0 and max(grid[1:], default=1) < 1 << 16
        binary = kernel.warmup(*arguments, grid=grid, **named, **OPTIONS)
        self.binaries[binary.hash] = binary

    def active(self):
        return contextlib.nullcontext()

    def capture(self, work):
        return lambda: None, work()


def run_layer(backend, dtype, rows, extras=False):
    """The operations of a decoder layer, on one sequence."""
    cached = np.dtype("float32" if dtype == torch.float32 else "float16")
    cache = backend.cache(CacheSpec(2, HEADS, DIM, 16 if rows > 1 else 2, cached), 1)
    backend._dtype, norm = dtype, backend.vector(np.ones(HIDDEN))

    def weight(outputs, inputs, gated=False):
        bias = torch.empty(outputs) if extras else None
        return Weight(torch.empty(outputs, inputs, dtype=dtype), bias, gated)

    def layer(ops):
        x = ops.embed(weight(VOCAB, HIDDEN))
        qkv = ops.linear(ops.norm(x, norm, 1e-6, x if extras else None), weight(3 * HIDDEN, HIDDEN))
        x = ops.attend(qkv, rows % 2, HEADS, (norm, norm) if extras else None, 1e-6)
        inner = ops.linear(x, weight(16384, HIDDEN, gated=True))
        return (ops.wanted(ops.linear(inner, weight(HIDDEN, 8192), x)),)

    zeros = np.zeros(rows, np.int32)
    batch = Batch(*[zeros] * 5, np.zeros((rows, DIM), np.float32), zeros[:1])
    [x] = backend.stage(layer, cache)(batch)
    cache.copy_planes(0, 0, range(1), range(1, 2))
    backend.download(x, HIDDEN)


def describe(device, kind, binary):
    ptx = binary.asm["ptx"]
    products = re.findall(r"\b(wgmma|mma)\.(?:mma_async\.)?sync\.aligned\.m\d+n\d+(k\d+\S*)", ptx)
    return {
        "architecture": device.architecture,
        "kind": kind,
        "kernel": binary.name,
        "cubin": len(binary.asm["cubin"]),
        "spare_shared": device.shared_bytes - binary.metadata.shared,
        "fusion": binary.metadata.enable_fp_fusion,
        "fused": "fma.rn.f32" in ptx,
        "products": sorted({".".join(x) for x in products}),
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", binary.asm["ttgir"]))),
    }


def compile_all(capability):
    device = Compiler(capability)
    backend = CudaBackend(device, float32=False)

    def report(kind):
        for binary in device.binaries.values():
            print(json.dumps(describe(device, kind, binary)), flush=True)
        device.binaries.clear()

    for rows in (1, 2048):
        run_layer(backend, torch.bfloat16, rows)
    report("bfloat16")
    for kind in ("float16", "float32"):
        run_layer(backend, getattr(torch, kind), 1, extras=True)
        report(kind)
    for rows in (1, 16):
        logits = backend.upload(np.zeros((rows, VOCAB)))
        draw = Draw(0, 1, 0, 1, 0, np.zeros(1, EDIT), np.zeros(VOCAB // 32, np.int32))
        backend.sample(logits, VOCAB, [draw] * rows)
        backend.score(logits, VOCAB, [0] * rows, top=rows)
    report("logits")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_all(int(argument))
