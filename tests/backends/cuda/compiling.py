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
from support.formats import FORMATS
from support.ops import Bench, Span, attend
from triton.backends.compiler import GPUTarget

from samebits.backends.batch import CacheGroup
from samebits.backends.cuda.backend import CudaBackend
from samebits.backends.cuda.runtime.device import OPTIONS, Device
from samebits.backends.draws import EDIT, Draw
from samebits.backends.entries import Entries, EntryAttention, Indexer, PositionPool
from samebits.backends.specs import (
    ClampedSwiglu,
    Convolution,
    Groupwise,
    LowRank,
    MatrixSpec,
    Mixture,
    Recurrence,
    Rotation,
)
from samebits.layers.rope import Rope

# Processors, and the shared memory of one program: an A100, an A10 and an H100.
CHIPS = {80: (108, 163 << 10), 86: (72, 99 << 10), 90: (132, 227 << 10)}
PASS_ON = ("arith.extf", "tt.broadcast", "tt.expand_dims")  # operations that keep a value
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


def run_others(device, kind):
    """What a Llama lacks, in the sizes of released models. Only bfloat16 has every variant."""
    backend, is_usual = (
        CudaBackend(device, compute_in_float32=kind == "float32"),
        kind == "bfloat16",
    )
    bench = Bench(backend, kind, "float32" if kind == "float32" else "float16", 16, blocks=1)

    def weight(outputs, inputs=HIDDEN, form=None, **spec):
        sizes = {"outputs": outputs, "inputs": inputs, "dtype": np.dtype(kind)}
        return backend.matrix(MatrixSpec(**sizes, stored=FORMATS.get(form), **spec), [], None)

    def ones(count):
        return backend.vector(np.ones(count))

    adapted = weight(HIDDEN, form="Q4_K", activation="gelu")
    factors = np.ones((2, 16, HIDDEN), np.float32)
    adapter = backend.adapter([LowRank(adapted, np.arange(HIDDEN), factors[0], factors[1].T)])
    bench.run(lambda ops, x: ops.linear(x, adapted), np.zeros((1, HIDDEN)), adapters=[adapter])

    clamped = {"activation": ClampedSwiglu(1.7, 7), "gated": True}
    up, down = weight(64, form="MXFP4", experts=128, **clamped), weight(HIDDEN, 32, experts=128)
    sigmoids = {} if is_usual else {"weighting": "sigmoid", "bias": ones(128), "scales": ones(128)}
    sigmoids |= {} if is_usual else {"groups": 8, "top_groups": 4}
    mixture = Mixture(up=up, down=down, top_k=8, renormalise=True, **sigmoids)
    convolution = Convolution(weight=ones(8), bias=ones(8), width=HIDDEN, taps=4, silu=True)
    recurrence = Recurrence(
        heads=16,
        key_heads=16,
        key_dim=128,
        value_dim=128,
        rates=ones(16),
        step_bias=ones(16),
        skips=None if is_usual else ones(16),
        delta_rule=is_usual,
    )

    def layer(ops, x):
        x, steps = ops.convolve(x, convolution), ops.columns(x, 0, 16)
        x = ops.scan(x, x, x, steps, steps if is_usual else None, recurrence)
        x = ops.experts(x, ops.columns(x, 0, 128), mixture, x)
        return ops.pointwise("softcap", ops.pointwise("silu_gate", x, x))

    bench.run(layer, np.zeros((1, HIDDEN)))
    if not is_usual:
        return
    for form, rows in (("Q4_K with Q6_K", 2048), ("FP8", 1)):
        table = weight(HIDDEN, form=form, activation="gelu_tanh")
        bench.run(lambda ops, w=table: ops.linear(ops.embed(w), w), spans=[Span([0] * rows)])
    centred = bench.norm(np.ones(HIDDEN), 1e-5, np.ones(HIDDEN), centred=True)
    bench.run(lambda ops, x: ops.norm(x, centred), np.zeros((1, HIDDEN)))
    for wide in (
        bench.attention(8, 1, 512, norms="qkv", rotary=128),
        bench.attention(8, 4, 256, softcap=50.0, sinks=True, window=128),
    ):
        qkv = np.zeros((1, (wide.heads + 2 * wide.kv_heads) * wide.head_dim))
        bench.run(lambda ops, x, own=wide: attend(ops, x, own), qkv)


def run_entries(device, kind):
    """DeepSeek 4's attention and streams, in their released sizes. They use every entry kernel."""
    backend = CudaBackend(device, compute_in_float32=kind == "float32")
    bench = Bench(backend, kind, "float32" if kind == "float32" else "float16", 16, blocks=1)
    pool = PositionPool.of(512, 4, backend.vector(np.ones(4096)), overlaps=True)
    indexer = Indexer(heads=64, keys=Entries(width=128, every=4, is_float32=True), top=512)
    attention = EntryAttention(
        heads=64,
        entries=Entries(width=512, window=128),
        key_dim=512,
        value_dim=512,
        scale=1.0,
        pooled=Entries(width=512, every=4),
        indexer=indexer,
        sinks=backend.vector(np.ones(64)),
    )
    rules = [Groupwise(kind="sinkhorn", groups=4, rounds=20), Groupwise(kind="clip", groups=2)]
    rotation = Rotation(Rope(64, 1e4), heads=64, start=448, interleaved=True)

    def layer(ops, x):
        def first(width):
            return ops.columns(x, 0, width)

        selection = ops.select(first(8192), first(64), first(128), indexer)
        q, pooled = ops.rotate(x, rotation), ops.pool(first(2048), pool)
        mixed = ops.attend_to_entries(q, first(512), attention, selection, pooled)
        weights = ops.groupwise(ops.groupwise(first(16), rules[0]), rules[1])
        total = ops.groupwise(ops.blend(weights, mixed, 4), Groupwise(kind="add", groups=4))
        return ops.join(total, ops.groupwise(x, Groupwise(kind="dot", groups=512, constant=sinks)))

    sinks = attention.sinks
    bench.run(layer, np.zeros((1, 64 * 512)))


def run_narrow(device):
    """Products whose loop over K has one turn, with each kind of addend."""
    backend = CudaBackend(device, compute_in_float32=False)
    bench, spec = (
        Bench(backend, "bfloat16", "float16"),
        MatrixSpec(outputs=100, inputs=100, dtype=np.dtype("bfloat16")),
    )
    for bias in (None, np.zeros(100)):
        weight = backend.matrix(spec, [], bias)
        bench.run(lambda ops, x, own=weight: ops.linear(x, own, x), np.zeros((1, 100)))


def sums_into_a_loaded_value(binary):
    """Whether a product takes as its accumulator anything that was read from memory."""
    ttir, loaded = binary.asm["ttir"], set()
    for name, operation, operands in re.findall(r"(%[\w#]+) = ([\w.]+) ([^:\n]*)", ttir):
        values = re.findall(r"%[\w#]+", operands)
        if operation == "tt.dot":
            if values[2] in loaded:
                return True
        elif operation == "tt.load" or (operation in PASS_ON and values[0] in loaded):
            loaded.add(name)
    return False


def run_sampling(device, rows):
    backend = CudaBackend(device, compute_in_float32=False)
    logits = backend.upload(np.zeros((rows, VOCAB)))
    draw = Draw(0, 1, 0, 1, 0, np.zeros(1, EDIT), np.zeros(VOCAB // 32, np.int32))
    backend.sample(logits, VOCAB, [draw] * rows)
    backend.score(backend.process(logits, VOCAB, [draw] * rows), VOCAB, [0] * rows, top=rows)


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
        "quantized": named.get("FORMAT") is not None,
        "spilled": spilled_bytes(binary),
        "spare_shared": device.shared_bytes - binary.metadata.shared,
        "sums_into_a_loaded_value": sums_into_a_loaded_value(binary),
        "fusion": binary.metadata.enable_fp_fusion,
        "fused": "fma.rn.f32" in ptx,
        "products": sorted({".".join(x) for x in products}),
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", binary.asm["ttgir"]))),
    }


def compile_all(capability):
    device = Compiler(capability)

    def report(kind, model):
        for binary, named in device.binaries.values():
            print(json.dumps(describe(device, kind, binary, named) | {"model": model}), flush=True)
        device.binaries.clear()

    run_layer(device, "bfloat16", 1, block_size=2)
    run_layer(device, "bfloat16", 2048)
    report("bfloat16", "Llama")
    for kind, dim in (("float16", 96), ("float32", 32)):  # float32 attention is slow to compile
        run_layer(device, kind, 1, heads=12, kv_heads=4, dim=dim, extras=True)
        report(kind, "Llama")
    for kind in ("bfloat16", "float16", "float32"):
        run_others(device, kind)
        run_entries(device, kind)
        report(kind, "other")
    run_narrow(device)
    report("bfloat16", "narrow")
    run_sampling(device, 1)
    run_sampling(device, 16)
    report("logits", "any")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_all(int(argument))
