"""Runs a few operations on any back end, the reference included."""

from typing import NamedTuple

import numpy as np

from samebits.backends.base import CacheSpec
from samebits.backends.batch import Batch, RowAdapters
from samebits.backends.shapes import TensorShape, trace_stage
from samebits.backends.specs import Attention, DistanceBias, MatrixSpec, Norm
from samebits.layers.rope import Rope

from .driving import fill_with_nan

KV_LAYERS, SLOTS, STATES = 4, 512, 6
# The largest error, as a share of the largest value, by the type of activations.
ERRORS = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


class Span(NamedTuple):
    positions: range | list  # which are its tokens too
    table: list = (0,)
    kv_layer: int = 0
    state_in: int = -1
    states_out: dict | None = None  # slots, by the position of the row that fills them
    two_way: range = range(0)  # the positions that see each other


class Bench:
    """Whatever an operation must not read is NaN: unwritten slots, and the padding of rows."""

    def __init__(self, backend, kind="float32", cache="float32", block_size=4, blocks=None):
        """`kind` is the type of activations, and by default of weights."""
        self.backend, self.kind, self.caches, self.error = backend, kind, {}, ERRORS[kind]
        self.cache_dtype, self.block_size = np.dtype(cache), block_size
        self.blocks = blocks or SLOTS // block_size
        self.matrix(np.zeros((1, 1)))  # on a GPU, the first weight settles the type of activations

    def matrix(self, values, bias=None, dtype=None, experts=1, **spec):
        stored = values.astype(dtype or self.kind)
        outputs, inputs = values.shape
        spec = MatrixSpec(
            outputs=outputs // experts, inputs=inputs, experts=experts, dtype=stored.dtype, **spec
        )
        return self.backend.matrix(spec, np.array_split(stored, min(3, outputs)), bias)

    def norm(self, values, eps, bias=None, centred=False, groups=1):
        weight, bias = (
            self.backend.vector(values),
            None if bias is None else self.backend.vector(bias),
        )
        return Norm(
            weight=weight, width=len(values), eps=eps, bias=bias, centred=centred, groups=groups
        )

    def attention(
        self,
        heads,
        kv_heads,
        dim,
        norms="",
        scale=None,
        base=1e4,
        rotary=None,
        sinks=False,
        bias_reach=None,
        **others,
    ):
        """`norms` has the letters of the heads that get one."""
        epsilons = {"q": 1e-3, "k": 0.3, "v": 0.1}
        rotary = dim if rotary is None else rotary
        if bias_reach:
            biases = self.backend.vector(normal(heads * (2 * bias_reach + 1)))
            others["distance_bias"] = DistanceBias(biases, bias_reach)
        return Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=dim,
            scale=scale or dim**-0.5,
            rope=Rope(rotary, base) if rotary else None,
            sinks=self.backend.vector(2 * normal(heads)) if sinks else None,
            **{f"{x}_norm": self.norm(normal(dim, seed=ord(x)), epsilons[x]) for x in norms},
            **others,
        )

    def cache(self, group):
        if group not in self.caches:
            spec = CacheSpec.of(group, KV_LAYERS, self.block_size, self.cache_dtype)
            cache = self.backend.cache(spec, self.blocks)
            if self.backend.name != "reference":  # which fails on any unwritten slot
                some = range(min(self.blocks, SLOTS // self.block_size))
                nan = -1 if self.cache_dtype == np.int8 else np.nan  # those bytes are a NaN scale
                cache.write(some, np.full_like(cache.read(some), nan))
            self.caches[group] = cache
        return self.caches[group]

    def stage(self, function, *widths):
        """Gives a function of the inputs, and optionally spans and wanted rows."""
        trace = trace_stage(lambda ops, *x: (function(ops, *x),), *map(TensorShape, widths))
        caches, states = {group: self.cache(group) for group in trace.kv_layers}, None
        if trace.state_size:
            states = self.backend.empty(STATES, trace.state_size)
            fill_with_nan(self.backend, states, range(STATES), trace.state_size)
        stage = self.backend.stage(trace, caches, states)

        def call(*inputs, spans=None, wanted=(), adapters=()):
            batch = batch_of(trace.columns, spans or [Span(range(len(inputs[0])))], wanted)
            batch = batch._replace(adapters=RowAdapters.of(adapters))
            [result] = stage(batch, *map(self.upload, inputs))
            return self.backend.download(result, trace.outputs[0].width)

        return call

    def run(self, function, *inputs, **batch):
        return self.stage(function, *(x.shape[1] for x in inputs))(*inputs, **batch)

    def upload(self, values):
        uploaded = self.backend.upload(values)
        if self.backend.name == "cpu":
            uploaded[:, values.shape[1] :] = np.nan
        return uploaded

    def reference(self):
        from .reference_backend import ReferenceBackend

        return Bench(ReferenceBackend(), self.kind, self.cache_dtype, self.block_size)

    def assert_conforms(self, compute, error=0):
        """`compute` takes a bench. Returns what it gave on this one."""
        found, expected = compute(self), compute(self.reference())
        assert found.shape == expected.shape
        assert abs(found - expected).max() <= max(self.error, error) * abs(expected).max()
        return found


def batch_of(columns, spans, wanted=()):
    counts = [len(span.positions) for span in spans]
    positions = np.concatenate([span.positions for span in spans])
    tables = np.cumsum([0] + [len(span.table) for span in spans[:-1]])
    values = {
        "tokens": positions,
        "positions": positions,
        "wanted": wanted,
        "kv_layers": np.repeat([span.kv_layer for span in spans], counts),
        "state_in": np.repeat([span.state_in for span in spans], counts),
        "state_out": [(x.states_out or {}).get(i, -1) for x in spans for i in x.positions],
        "state_base": 0 * positions,
        "last_seen": [x.two_way[-1] if i in x.two_way else i for x in spans for i in x.positions],
        "tables": np.repeat(tables, counts),
        "blocks": np.concatenate([span.table for span in spans]),
    }

    def fill(column):
        if column.name == "rotations":
            return column.owner.at(np.maximum(positions - column.owner.lag, 0))
        if column.name == "host_rows":
            return column.owner.at(positions, positions[:, None])
        return np.array(values[column.name], np.int32)

    filled = {x: fill(x) for x in columns}
    return Batch(np.cumsum([0, *counts], dtype=np.int32), filled)


def cpu_bench(threads=3, **options):
    from samebits.backends.cpu.backend import CpuBackend

    return Bench(CpuBackend(threads), **options)


def cuda_bench(kind, processors=None, **options):
    from samebits.backends.cuda.backend import CudaBackend, open_device

    device = open_device(0.9)
    device.processors = processors or device.processors
    backend = CudaBackend(device, compute_in_float32=kind == "float32")
    return Bench(backend, kind, "float32" if kind == "float32" else "float16", **options)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def attend(ops, qkv, layer):
    q, kv = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    parts = (ops.columns(qkv, start, start + n) for start, n in ((0, q), (q, kv), (q + kv, kv)))
    return ops.attend(*parts, layer)


def attend_in_steps(bench, layer, steps, qkv=None):
    """Each step is spans of two sequences, as (sequence, positions). Returns the rows in order."""
    width = (layer.heads + 2 * layer.kv_heads) * layer.head_dim
    qkv = normal(2, SLOTS // 2, width) if qkv is None else qkv
    tables = np.random.default_rng(0).permutation(bench.blocks).reshape(2, -1)
    tables[1].sort()  # neighbouring blocks are read as one run

    def slid(table, start):
        """Reading a block that has slid out would be a segmentation fault."""
        gone = max(start + 1 - (layer.window or SLOTS), 0) // bench.block_size
        return np.concatenate([np.full(gone, -(2**31)), table[gone:]])

    stage, found = bench.stage(lambda ops, x: attend(ops, x, layer), width), {}
    for step in steps:
        spans = [
            Span(positions, slid(tables[seq], positions[0]), 1 + 2 * seq) for seq, positions in step
        ]
        rows = [(seq, position) for seq, positions in step for position in positions]
        found |= zip(rows, stage(np.stack([qkv[row] for row in rows]), spans=spans), strict=True)
    return np.stack([found[row] for row in sorted(found)])


# Chunks that end inside blocks and groups, beside a decode.
MIXED_STEPS = [[(0, range(131)), (1, range(5))], [(1, range(5, 70)), (0, [131])]]


def on_a_grid(values, bits):
    """Values that quantising keeps: whole numbers that reach its limit in every block of 32,
    times a power of two for each block. Activations reach the upper limit (bits > 0), and weights
    the lower.
    """
    random = np.random.default_rng(values.shape)
    limit = 2 ** (bits - 1) - 1 if bits > 0 else 2 ** (-bits - 1)
    whole = random.integers(1 - limit, limit, values.shape)
    whole[:, ::32] = limit * np.sign(bits)
    scales = 2.0 ** random.integers(-2, 2, values.shape) / 2 ** (abs(bits) - 1)
    return (whole * scales.repeat(32, axis=1)[:, : values.shape[1]]).astype(values.dtype)
