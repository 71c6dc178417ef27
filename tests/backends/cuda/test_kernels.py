"""What is particular to a GPU: tiles, splits, graphs and the size of its cache."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from support.cuda import NATIVE
from support.cuda.devices import watch
from support.ops import MIXED_STEPS, Span, attend, attend_in_steps, cuda_bench, normal

from samebits.backends.batch import CacheGroup
from samebits.backends.cuda import stage
from samebits.backends.cuda.kernels import matmul

NARROW = ["float16", "bfloat16"] if NATIVE else ["float16"]
GROUP = CacheGroup(kv_heads=2, head_dim=24)


@pytest.mark.parametrize("kind", NARROW)
@pytest.mark.parametrize("spec", [{}, {"activation": "silu", "gated": True}], ids=str)
def test_no_tile_or_neighbour_changes_a_product(kind, spec, monkeypatch):
    x, bench = normal(130, 2048 if NATIVE else 384), cuda_bench(kind)
    weight = bench.matrix(normal(154, x.shape[1]) / x.shape[1] ** 0.5, normal(154), **spec)

    def product(x):
        return bench.run(lambda ops, a, b: ops.linear(a, weight, b), x, x[:, : weight.spec.width])

    alone = [product(x[row : row + 1]) for row in (0, 77, 129)]
    for tile in matmul.TILES:
        monkeypatch.setattr(matmul, "choose_tile", lambda *_, t=tile: t._replace(stages=2))
        assert (product(x)[[0, 77, 129]] == np.concatenate(alone)).all()


def test_float16_activations_saturate():
    bench = cuda_bench("float16")
    weight = bench.matrix(np.array([[1, 2**-14], [-60000, -60000]]))
    assert bench.run(lambda ops, a: ops.linear(a, weight), np.ones((1, 2))).tolist() == [
        [1, -65504]
    ]


@pytest.mark.parametrize("kind", ["float32", *NARROW])
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.full
def test_a_prompt_row_and_a_decode_row_agree_whoever_folds_the_splits(kind, sinks):
    cuts = [0, 1, 30, 63, 64, 65, 128, 129, 130, 131, 132]
    pieces = [[(0, range(a, b))] for a, b in pairwise(cuts)] + [[(1, range(70))]]
    bench = cuda_bench(kind, processors=1)
    together = attend_in_steps(bench, bench.attention(3, 1, 24, sinks=sinks), MIXED_STEPS)
    bench = cuda_bench(kind, processors=2, block_size=32)
    seen = watch(bench.backend)
    assert (
        attend_in_steps(bench, bench.attention(3, 1, 24, sinks=sinks), pieces) == together
    ).all()
    assert seen["fold_splits"] > 0 and seen["replays"] > 0


def test_a_replay_with_fewer_rows_writes_only_their_slots():
    bench = cuda_bench("float16")
    seen, layer = watch(bench.backend), bench.attention(2, GROUP.kv_heads, GROUP.head_dim)
    run = bench.stage(lambda ops, x: attend(ops, x, layer), 144)
    for block, rows in [(5, 4), (5, 4), (9, 3)]:
        assert np.isfinite(run(normal(rows, 144), spans=[Span(range(rows), [block], 1)])).all()
    assert (seen["captures"], seen["replays"]) == (1, 2)
    contents = bench.cache(GROUP).read(range(128))
    written = np.argwhere(np.isfinite(contents).any(axis=(2, 4))).tolist()
    assert written == [[5, 1, slot] for slot in range(4)] + [[9, 1, slot] for slot in range(3)]


def test_the_graph_unused_for_longest_makes_room(monkeypatch):
    monkeypatch.setattr(stage, "MAX_GRAPHS", 2)
    bench = cuda_bench("float32")
    seen, weight, captures = watch(bench.backend), bench.matrix(2 * np.eye(16)), []
    double = bench.stage(lambda ops, x: ops.linear(x, weight), 16)
    for step, rows in enumerate([1, 1, 2, 2, 1, 4, 1, 2, 2, 600, 600]):
        x = normal(rows, 16, seed=step)
        assert (double(x) == 2 * x).all()
        captures.append(seen["captures"])
    assert captures == [0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3]


def test_snapshots_restore_to_other_blocks():
    cache = cuda_bench("float16").cache(GROUP)
    contents = normal(3, *cache.data.shape[1:]).astype(np.float16)
    cache.write([4, 9, 1], contents)
    saved = cache.read([9, 1])
    cache.write([0, 9], saved)
    assert (cache.read([4, 0, 9]) == contents).all()
    assert torch.from_numpy(saved).is_pinned() == NATIVE


def test_a_cache_of_more_than_2_to_the_31_elements():
    """Few blocks are ever touched, so without a GPU the rest take no memory."""
    small = cuda_bench("float16", block_size=256)
    last = 2**31 // small.cache(GROUP).data[0].numel() + 1

    def compute(bench, block):
        layer, cache = bench.attention(2, GROUP.kv_heads, GROUP.head_dim), bench.cache(GROUP)
        run = bench.stage(lambda ops, x: attend(ops, x, layer), 144)
        run(normal(1, 144), spans=[Span([0], [block])])
        cache.copy_layers(block, 0, range(1), range(1, 4))
        mixed = run(normal(2, 144), spans=[Span([1, 2], [block], 3)])
        return mixed.tolist(), cache.read([block])[0, 3, :, :3].tolist()

    assert compute(cuda_bench("float16", block_size=256, blocks=last + 1), last) == compute(
        small, 1
    )
