"""Compiles, for a GPU that is not there, whatever the back end would launch on it.

Run as `python compiling.py 80 90`, without TRITON_INTERPRET. Prints a line of JSON a binary.
Arguments go through Triton's own dispatch, so these are the binaries that a real run would get.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from samebits.backends.base import BFLOAT16, EDIT, Batch, CacheSpec, Draw, MatrixSpec
from samebits.backends.cuda.backend import CudaBackend
from samebits.backends.cuda.runtime.device import OPTIONS, Device

# Processors, and the shared memory of one program: an A100, an A10 and an H100.
CHIPS = {80: (108, 163 << 10), 86: (72, 99 << 10), 90: (132, 227 << 10)}
HIDDEN, INNER, VOCAB = 2048, 5632, 49152  # as in Ouro-1.4B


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
        self.binaries[binary.hash] = binary, named

    def active(self):
        return contextlib.nullcontext()

    def capture(self, work):
        return lambda: None, work()

    def wait(self):
        pass

    def release(self):
        pass

    def free_memory(self):
        return 0


def run_layer(device, kind, rows, heads=16, kv_heads=16, dim=128, block_size=16, extras=False):
    """The operations of a decoder layer, on one sequence. Float32 has bfloat16 weights."""
    backend = CudaBackend(device, float32=kind == "float32")
    cached = np.dtype("float32" if kind == "float32" else "float16")
    cache = backend.cache(CacheSpec(2, kv_heads, dim, block_size, cached), 1)
    norm = backend.vector(np.ones(HIDDEN))

    def weight(outputs, inputs, gated=False):
        spec = MatrixSpec(outputs, inputs, cached if kind == "float16" else BFLOAT16, gated)
        return backend.matrix(spec, [], np.zeros(outputs) if extras else None)

    table, to_qkv = weight(VOCAB, HIDDEN), weight((heads + 2 * kv_heads) * dim, HIDDEN)
    up, down = weight(2 * INNER, heads * dim, gated=True), weight(HIDDEN, INNER)

    def layer(ops):
        x = ops.embed(table)
        qkv = ops.linear(ops.norm(x, norm, 1e-6, x if extras else None), to_qkv)
        mixed = ops.attend(qkv, rows % 2, heads, (norm, norm) if extras else None, 1e-6)
        return (ops.wanted(ops.linear(ops.linear(mixed, up), down, x)),)

    zeros = np.zeros(rows, np.int32)
    batch = Batch(*[zeros] * 5, np.zeros((rows, dim), np.float32), zeros[:1])
    [x] = backend.stage(layer, cache)(batch)
    cache.copy_planes(0, 0, range(1), range(1, 2))
    if not extras:
        [x] = backend.stage(lambda ops, x: (ops.linear(x, table),), cache)(None, x)
    backend.download(x, 1)


def run_sampling(device, rows):
    backend = CudaBackend(device, float32=False)
    logits = backend.upload(np.zeros((rows, VOCAB)))
    draw = Draw(0, 1, 0, 1, 0, np.zeros(1, EDIT), np.zeros(VOCAB // 32, np.int32))
    backend.sample(logits, VOCAB, [draw] * rows)
    backend.score(logits, VOCAB, [0] * rows, top=rows)


def spilled_bytes(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def describe(device, kind, binary, named):
    ptx = binary.asm["ptx"]
    products = re.findall(r"\b(wgmma|mma)\.(?:mma_async\.)?sync\.aligned\.m\d+n\d+(k\d+\S*)", ptx)
    return {
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "kind": kind,
        "kernel": binary.name,
        "tile": [named.get("ROWS"), named.get("COLUMNS")],
        "spilled": spilled_bytes(binary),
        "spare_shared": device.shared_bytes - binary.metadata.shared,
        "fusion": binary.metadata.enable_fp_fusion,
        "fused": "fma.rn.f32" in ptx,
        "products": sorted({".".join(x) for x in products}),
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", binary.asm["ttgir"]))),
    }


def compile_all(capability):
    device = Compiler(capability)

    def report(kind):
        for binary, named in device.binaries.values():
            print(json.dumps(describe(device, kind, binary, named)), flush=True)
        device.binaries.clear()

    run_layer(device, "bfloat16", 1, block_size=2)
    run_layer(device, "bfloat16", 2048)
    report("bfloat16")
    for kind, dim in (("float16", 96), ("float32", 32)):  # float32 attention is slow to compile
        run_layer(device, kind, 1, heads=12, kv_heads=4, dim=dim, extras=True)
        report(kind)
    run_sampling(device, 1)
    run_sampling(device, 16)
    report("logits")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_all(int(argument))
