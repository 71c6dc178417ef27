"""Each kernel beside the CPU back end's, and beside itself under other batches and tiles."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from devices import NATIVE, watch
from support.checkpoints import BF16

from samebits.backends.base import BFLOAT16, Batch, CacheSpec, MatrixSpec
from samebits.backends.cpu.backend import CpuBackend
from samebits.backends.cuda import stage
from samebits.backends.cuda.backend import CudaBackend, open_device
from samebits.backends.cuda.kernels import matmul
from samebits.layers.rope import Rope

ERRORS = {"float32": 2e-5, "float16": 3e-3} | ({"bfloat16": 2e-2} if NATIVE else {})
every_type = pytest.mark.parametrize("kind", ERRORS)


class Bench:
    """A back end with a cache full of NaN, on which to run single operations."""

    def __init__(self, backend, kind, kv_heads=2, dim=24, block_size=4, blocks=128):
        self.backend, self.kind = backend, kind
        dtype = np.dtype("float32" if kind == "float32" else "float16")
        self.cache = backend.cache(CacheSpec(4, kv_heads, dim, block_size, dtype), blocks)
        every = range(blocks)
        self.cache.write(every, np.full_like(self.cache.read(every), np.nan))
        self.rope = Rope(dim, 1e4, 4096)
        self.matrix(np.zeros((1, 1)))  # settles the type of activations

    def matrix(self, values, bias=None, gated=False):
        stored = (
            values.astype(BF16).view(BFLOAT16)
            if self.kind == "bfloat16"
            else values.astype(self.kind)
        )
        spec = MatrixSpec(*values.shape, stored.dtype, gated)
        return self.backend.matrix(spec, [stored[:64], stored[64:]][: 1 + (len(stored) > 64)], bias)

    def batch(self, spans, wanted=()):
        """Each span is its positions, its first plane and its block table."""
        starts = np.cumsum([0] + [len(table) for *_, table in spans])
        rows = [(p, p, x[1], at) for x, at in zip(spans, starts, strict=False) for p in x[0]]
        tokens, positions, planes, tables = np.array(rows, np.int32).T.copy()
        blocks = np.concatenate([table for *_, table in spans]).astype(np.int32)
        rotations = self.rope.at(positions, 4096)
        return Batch(
            tokens, positions, planes, tables, blocks, rotations, np.array(wanted, np.int32)
        )

    def run(self, operation, width, batch, *inputs):
        prepared = self.backend.stage(lambda ops, *x: (operation(ops, *x),), self.cache)
        [result] = prepared(batch, *map(self.backend.upload, inputs))
        return self.backend.download(result, width)

    def by_rows(self, operation, width, *inputs):
        return self.run(operation, width, self.batch([(range(len(inputs[0])), 0, [0])]), *inputs)


def cuda(kind, processors=None, **sizes):
    device = open_device(0.9)
    device.processors = processors or device.processors
    return Bench(CudaBackend(device, kind == "float32"), kind, **sizes)


def assert_like_the_cpu(kind, compute, **sizes):
    found, expected = compute(cuda(kind, **sizes)), compute(Bench(CpuBackend(1), kind, **sizes))
    assert found.shape == expected.shape
    assert abs(found - expected).max() <= ERRORS[kind] * abs(expected).max()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def product(bench, mode, x, outputs=154):
    weights = normal(outputs, x.shape[1]) / x.shape[1] ** 0.5
    weight = bench.matrix(weights, None if mode == "plain" else normal(outputs), mode == "gated")
    if mode == "residual":
        added = np.resize(x.T, (outputs, len(x))).T
        return bench.by_rows(lambda ops, a, b: ops.linear(a, weight, b), outputs, x, added)
    return bench.by_rows(
        lambda ops, a: ops.linear(a, weight), outputs // (1 + (mode == "gated")), x
    )


@every_type
@pytest.mark.parametrize("mode", ["plain", "gated", "residual"])
@pytest.mark.parametrize("inputs", [77, 256])
def test_matmul(kind, mode, inputs):
    assert_like_the_cpu(kind, lambda bench: product(bench, mode, normal(70, inputs)))


@pytest.mark.parametrize("kind", sorted(ERRORS.keys() - {"float32"}))
@pytest.mark.parametrize("mode", ["gated", "residual"])
def test_no_tile_or_neighbour_changes_a_product(kind, mode, monkeypatch):
    x, bench = normal(130, 2048 if NATIVE else 384), cuda(kind)
    alone = [product(bench, mode, x[row : row + 1]) for row in (0, 77, 129)]
    for tile in matmul.TILES:
        monkeypatch.setattr(matmul, "choose_tile", lambda *_, t=tile: t._replace(stages=2))
        assert (product(bench, mode, x)[[0, 77, 129]] == np.concatenate(alone)).all()


def test_logits_are_float32_and_float16_activations_saturate():
    bench = cuda("float16")
    weight, x = bench.matrix(np.array([[1, 2**-14], [-60000, -60000]])), np.ones((1, 2))
    assert bench.run(lambda ops, a: ops.linear(a, weight), 2, None, x).tolist() == [
        [1 + 2**-14, -120000]
    ]
    assert bench.by_rows(lambda ops, a: ops.linear(a, weight), 2, x).tolist() == [[1, -65504]]


@every_type
@pytest.mark.parametrize("width", [100, 2500])
@pytest.mark.parametrize("residual", [False, True])
def test_norm(kind, width, residual):
    def compute(bench, rows=slice(None)):
        weight = bench.backend.vector(normal(width))
        inputs = normal(19, width)[rows], normal(19, width, seed=1)[rows]
        return bench.by_rows(
            lambda ops, x, y: ops.norm(x, weight, 0.1, y if residual else None), width, *inputs
        )

    assert_like_the_cpu(kind, compute)
    assert (compute(cuda(kind))[17] == compute(cuda(kind), slice(17, 18))).all()


@every_type
def test_embedding_and_wanted_rows(kind):
    def compute(bench):
        table = bench.matrix(normal(90, 100))
        batch = bench.batch([([89, 3, 0, 64, 7], 0, [0])], wanted=[0, 3, 4])
        return bench.run(lambda ops: ops.wanted(ops.embed(table, 2.5)), 100, batch)

    assert_like_the_cpu(kind, compute)


def attend(bench, heads, steps, qk_norm=False):
    """Run steps of (sequence, positions) spans. Returns each sequence's rows by position."""
    spec, found = bench.cache.spec, {}
    dim, length = spec.head_dim, 160
    tables = np.random.default_rng(0).permutation(2 * length // spec.block_size).reshape(2, -1)
    qkv = normal(2, length, (heads + 2 * spec.kv_heads) * dim)
    norms = tuple(bench.backend.vector(normal(dim, seed=i)) for i in (1, 2)) if qk_norm else None
    for spans in steps:
        batch = bench.batch([(positions, 2 * seq, tables[seq]) for seq, positions in spans])
        rows = [(seq, p) for seq, positions in spans for p in positions]
        x = np.stack([qkv[row] for row in rows])
        out = bench.run(lambda ops, x: ops.attend(x, 1, heads, norms, 1e-3), heads * dim, batch, x)
        found |= zip(rows, out, strict=True)
    return np.stack([found[row] for row in sorted(found)])


MIXED = [[(0, range(131)), (1, range(5))], [(1, range(5, 70)), (0, [131])]]


@every_type
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "qk_norm"),
    [(2, 2, 128, False), (6, 2, 24, True), (2, 1, 6, False)],
)
def test_rope_and_attention(kind, heads, kv_heads, dim, qk_norm):
    assert_like_the_cpu(
        kind, lambda bench: attend(bench, heads, MIXED, qk_norm), kv_heads=kv_heads, dim=dim
    )


@every_type
def test_a_prompt_row_and_a_decode_row_agree_whoever_folds_the_splits(kind):
    cuts = [0, 1, 30, 63, 64, 65, 128, 129, 130, 131, 132]
    pieces = [[(0, range(a, b))] for a, b in pairwise(cuts)] + [[(1, range(70))]]
    together = attend(cuda(kind, processors=1, kv_heads=1), 3, MIXED)
    bench = cuda(kind, processors=2, kv_heads=1, block_size=32)
    seen = watch(bench.backend)
    assert (attend(bench, 3, pieces) == together).all()
    assert seen["fold_splits"] == seen["attend_to_splits"] > 0


def test_a_replay_with_fewer_rows_writes_only_their_slots():
    bench = cuda("float16")
    backend = bench.backend
    seen = watch(backend)
    run = backend.stage(lambda ops, x: (ops.attend(x, 0, 2, None, 0),), bench.cache)
    for block, rows in [(5, 4), (9, 3)]:
        [out] = run(bench.batch([(range(rows), 1, [block])]), backend.upload(normal(rows, 144)))
        assert np.isfinite(backend.download(out, 48)).all()
    assert (seen["captures"], seen["replays"]) == (1, 1)
    written = np.argwhere(np.isfinite(bench.cache.read(range(128))).any(axis=(2, 4))).tolist()
    assert written == [[5, 1, slot] for slot in range(4)] + [[9, 1, slot] for slot in range(3)]


def test_the_graph_unused_for_longest_makes_room(monkeypatch):
    monkeypatch.setattr(stage, "MOST_GRAPHS", 2)
    bench = cuda("float32")
    backend, weight = bench.backend, bench.matrix(2 * np.eye(16))
    seen, captures = watch(backend), []
    double = backend.stage(lambda ops, x: (ops.linear(x, weight),), bench.cache)
    for step, rows in enumerate([1, 2, 1, 4, 1, 2, 600, 600]):
        x = normal(rows, 16, seed=step)
        assert (backend.download(double(None, backend.upload(x))[0], 16) == 2 * x).all()
        captures.append(seen["captures"])
    assert captures == [1, 2, 2, 3, 3, 4, 4, 4]


@pytest.mark.parametrize("kind", ["float16", "float32"])
def test_plane_copies(kind):
    def compute(bench):
        def run(position, plane, layer):
            batch = bench.batch([(position, plane, [7, 2])])
            x = normal(len(position), 144, seed=layer)
            return bench.run(lambda ops, x: ops.attend(x, layer, 2, None, 0), 48, batch, x)

        run(range(6), 0, 0), run(range(6), 0, 1)
        for position in range(6):
            bench.cache.copy_planes([7, 2][position // 4], position % 4, range(2), range(2, 4))
        return np.concatenate([run([6], 2, layer) for layer in (0, 1)])

    assert_like_the_cpu(kind, compute)


def test_snapshots_restore_to_other_blocks():
    cache = cuda("float16").cache
    contents = normal(3, *cache.data.shape[1:]).astype(np.float16)
    cache.write([4, 9, 1], contents)
    saved = cache.read([9, 1])
    cache.write([0, 9], saved)
    assert (cache.read([4, 0, 9]) == contents).all()
    assert torch.from_numpy(saved).is_pinned() == NATIVE


def test_a_cache_of_more_than_2_to_the_31_elements():
    """Only one block is ever touched, so without a GPU the rest takes no memory."""
    small, large = cuda("float16", block_size=256), cuda("float16", block_size=256)
    last = 2**31 // small.cache.data[0].numel() + 1
    large.cache = large.backend.cache(small.cache.spec, last + 1)

    def compute(bench, block):
        def run(positions, plane):
            batch, x = bench.batch([(positions, plane, [block])]), normal(len(positions), 144)
            return bench.run(lambda ops, x: ops.attend(x, 0, 2, None, 0), 48, batch, x)

        run([0], 0), bench.cache.copy_planes(block, 0, range(1), range(1, 4))
        return run([1, 2], 3).tolist(), bench.cache.read([block])[0, 3, :, :3].tolist()

    assert compute(large, last) == compute(small, 1)
