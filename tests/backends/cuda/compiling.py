"""Compiles, for a GPU that is not there, whatever the back end would launch on it.

Run as `PYTHONPATH=tests python compiling.py 80 90`, without TRITON_INTERPRET.
Prints a line of JSON a binary.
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
from support.ops import Bench, Span, attend
from triton.backends.compiler import GPUTarget

from samebits.backends.batch import CacheGroup
from samebits.backends.cuda.backend import CudaBackend
from samebits.backends.cuda.runtime.device import OPTIONS, Device
from samebits.backends.draws import EDIT, Draw
from samebits.backends.ops import MatrixSpec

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
    backend = CudaBackend(device, compute_in_float32=kind == "float32")
    cached, stored = {"float32": ("float32", "bfloat16")}.get(kind, ("float16", kind))
    bench = Bench(backend, stored, cached, block_size, blocks=1)
    norm = bench.norm(np.ones(HIDDEN), eps=1e-6)
    attention = bench.attention(
        heads, kv_heads, dim, norms="qk" if extras else "", window=100 if extras else None
    )

    def weight(outputs, inputs, **spec):
        spec = MatrixSpec(outputs=outputs, inputs=inputs, dtype=np.dtype(stored), **spec)
        return backend.matrix(spec, [], np.zeros(outputs) if extras else None)

    table = weight(VOCAB, HIDDEN, float32_out=True)
    to_qkv = weight((heads + 2 * kv_heads) * dim, HIDDEN)
    up = weight(2 * INNER, heads * dim, activation="silu", gated=True)
    down = weight(HIDDEN, INNER)

    def layer(ops):
        x = ops.embed(table)
        mixed = attend(ops, ops.linear(ops.norm(x, norm, x if extras else None), to_qkv), attention)
        x = ops.take(ops.linear(ops.linear(mixed, up), down, x))
        return ops.columns(x, 1, 9) if extras else ops.linear(x, table)

    bench.cache(CacheGroup(kv_heads, dim)).copy_layers(0, 0, range(1), range(1, 2))
    bench.run(layer, spans=[Span([0] * rows, kv_layer=rows % 2)], wanted=[0])


def run_sampling(device, rows):
    backend = CudaBackend(device, compute_in_float32=False)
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
