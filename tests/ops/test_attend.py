from itertools import pairwise

import numpy as np
import pytest
from support.ops import MIXED_STEPS, Span, attend, attend_in_steps, cpu_bench, normal

from samebits.backends.batch import CacheGroup
from samebits.backends.cpu.kernels.attention import head_splits
from samebits.backends.specs import BiasBasis
from samebits.layers.recurrent import split

SHAPES = {
    "one pair": {"heads": 1, "kv_heads": 1, "dim": 2},
    "wide": {"heads": 2, "kv_heads": 2, "dim": 128},
    "grouped, with norms": {"heads": 6, "kv_heads": 2, "dim": 24, "norms": "qk"},
    "its own scale": {"heads": 2, "kv_heads": 1, "dim": 6, "scale": 0.9},
    "a window": {"heads": 4, "kv_heads": 2, "dim": 24, "window": 37},
    "a window of one": {"heads": 2, "kv_heads": 1, "dim": 6, "window": 1},
    "no RoPE, an odd head": {"heads": 2, "kv_heads": 2, "dim": 25, "rotary": 0},
    "partial RoPE, a value norm": {
        "heads": 2,
        "kv_heads": 1,
        "dim": 40,
        "rotary": 6,
        "norms": "qkv",
    },
    "very wide": {"heads": 1, "kv_heads": 1, "dim": 130, "window": 40},
    "a soft cap": {"heads": 2, "kv_heads": 1, "dim": 6, "softcap": 0.7, "window": 20},
    "sinks": {"heads": 6, "kv_heads": 2, "dim": 6, "sinks": True, "window": 3},
    "a distance bias": {"heads": 4, "kv_heads": 2, "dim": 6, "rotary": 0, "bias_reach": 140},
}
# A key that lies between two float16 values may round to either.
CACHE_ERRORS = {"float32": 0, "float16": 1e-3, "int8": 1e-2}


def conforming(bench, compute):
    return bench.assert_conforms(compute, CACHE_ERRORS[bench.cache_dtype.name])


def in_pieces(cuts):
    return [[(0, range(a, b))] for a, b in pairwise(cuts)] + [[(1, range(70))]]


@pytest.mark.parametrize("shape", SHAPES)
def test_attend(make_bench, shape):
    def compute(bench, steps=MIXED_STEPS):
        return attend_in_steps(bench, bench.attention(**SHAPES[shape]), steps)

    whole = conforming(make_bench(), compute)
    pieces = in_pieces([0, 1, 63, 64, 65, 129, 132])
    assert compute(make_bench(block_size=32), pieces).tobytes() == whole.tobytes()


@pytest.mark.parametrize("cache", ["float16", "float32", "int8"])
@pytest.mark.parametrize("shape", [(4, 2, 24), (9, 3, 64), (2, 2, 96), (32, 1, 128), (64, 1, 8)])
@pytest.mark.parametrize("window", [None, 5, 70])
def test_every_block_size_and_tile_of_the_cpu(cache, shape, window):
    def compute(bench, chunk=132):
        steps = in_pieces([*range(0, 132, chunk), 132])
        return attend_in_steps(bench, bench.attention(*shape, window=window), steps)

    whole = conforming(cpu_bench(cache=cache, block_size=16), compute)
    for block_size, chunk in [(2, 1), (4, 7), (8, 64), (32, 3), (256, 33)]:
        bench = cpu_bench(cache=cache, block_size=block_size)
        assert compute(bench, chunk).tobytes() == whole.tobytes()


def test_a_span_ends_where_the_batch_says_though_the_positions_run_on(bench):
    steps = [[(1, range(5))], [(0, range(5)), (1, range(5, 9))]]
    conforming(bench, lambda own: attend_in_steps(own, own.attention(2, 1, 8), steps))


def test_layers_of_several_geometries_and_rotations_in_one_stage(bench):
    """The first needs the most scratch memory, and the third has the first's cache group."""

    def compute(bench):
        layers = [
            bench.attention(2, 1, 8),
            bench.attention(1, 1, 16, base=50),
            bench.attention(2, 1, 8, base=7),
        ]

        def function(ops, x):
            mixed = attend(ops, x, layers[0])
            for layer in layers[1:]:
                k, v = (ops.columns(x, at, at + layer.head_dim) for at in (16, 32))
                mixed = ops.attend(mixed, k, v, layer)
            return mixed

        stage, table = bench.stage(function, 48), range(20)
        first = stage(normal(70, 48), spans=[Span(range(70), table)])
        return np.concatenate([first, stage(normal(1, 48), spans=[Span([70], table)])])

    conforming(bench, compute)


def test_a_layer_may_share_anothers_keys_and_values(bench):
    def compute(bench):
        first, second = (bench.attention(2, 1, 8, window=9) for _ in range(2))
        sharing = bench.attention(2, 1, 8, window=9, norms="q", kv_source=second)

        def function(ops, x):
            k, v = ops.columns(x, 16, 24), ops.columns(x, 24, 32)
            mixed = ops.attend(attend(ops, x, first), v, k, second)
            return ops.attend(mixed, None, None, sharing)

        return bench.run(function, normal(30, 32), spans=[Span(range(30), range(8))])

    conforming(bench, compute)


def test_a_token_that_has_left_the_window_cannot_poison_a_later_one(make_bench):
    def compute(qkv):
        bench = make_bench()
        return attend_in_steps(bench, bench.attention(1, 1, 16, window=3), [[(0, range(9))]], qkv)

    qkv = normal(1, 9, 48)
    clean = compute(qkv)
    qkv[0, 1] = np.nan
    assert (compute(qkv)[4:] == clean[4:]).all()


def test_a_later_token_cannot_poison_an_earlier_one_in_its_chunk(make_bench):
    def compute(qkv):
        bench = make_bench()
        return attend_in_steps(bench, bench.attention(1, 1, 16), [[(0, range(6))]], qkv)

    qkv = normal(1, 6, 48)
    clean = compute(qkv)
    qkv[0, 5] = np.nan
    assert (compute(qkv)[:5] == clean[:5]).all()


def test_copied_kv_layers_are_read_as_if_they_had_been_written(bench):
    def compute(bench):
        layer, table = bench.attention(2, 2, 24), [7, 2]

        def run(positions, kv_layer):
            x = normal(len(positions), 144, seed=kv_layer)
            spans = [Span(positions, table, kv_layer)]
            return bench.run(lambda ops, x: attend(ops, x, layer), x, spans=spans)

        run(range(6), 0), run(range(6), 1)
        cache = bench.cache(CacheGroup.of(layer))
        for position in range(6):
            cache.copy_layers(table[position // 4], position % 4, range(2), range(2, 4))
        return np.concatenate([run([6], kv_layer) for kv_layer in (2, 3)])

    conforming(bench, compute)


@pytest.mark.parametrize(
    "shape",
    ["grouped, with norms", "no RoPE, an odd head", "wide", "a window", "sinks", "a distance bias"],
)
def test_attention_in_both_directions(make_bench, shape):
    def compute(bench, steps=(((0, range(131)), (1, range(5))),)):
        return attend_in_steps(bench, bench.attention(**SHAPES[shape], causal=False), steps)

    together = conforming(make_bench(), compute)
    apart = [[(1, range(5))], [(0, range(131))]]
    assert compute(make_bench(block_size=32), apart).tobytes() == together.tobytes()


@pytest.mark.parametrize("block_size", [4, 32])
@pytest.mark.parametrize("shape", [(9, 3, 64), (2, 2, 96), (32, 1, 8)])
def test_rows_that_share_a_prefix_get_the_bits_that_they_get_alone(shape, block_size):
    """Three branch at 160 and two at 96, in any order. Some have drafts, and one shares nothing."""
    branches = [(160, 170, 1), (96, 101, 3), (160, 161, 2), (0, 70, 1), (96, 96, 1), (160, 230, 1)]

    def compute(bench, together):
        layer, each = bench.attention(*shape, sinks=True), 256 // block_size
        width = (layer.heads + 2 * layer.kv_heads) * layer.head_dim
        stage, stem = bench.stage(lambda ops, x: attend(ops, x, layer), width), np.arange(each)
        stage(normal(160, width), spans=[Span(range(160), stem)])
        rows, spans = [], []
        for seed, (shared, start, count) in enumerate(branches, 1):
            table = np.where(stem < shared // block_size, stem, stem + seed * each)
            qkv = normal(start + count - shared, width, seed=seed)
            if start > shared:
                stage(qkv[:-count], spans=[Span(range(shared, start), table)])
            rows.append(qkv[-count:])
            spans.append(Span(range(start, start + count), table))
        if together:
            return stage(np.concatenate(rows), spans=spans)
        return np.concatenate([stage(x, spans=[span]) for x, span in zip(rows, spans, strict=True)])

    options = {"block_size": block_size, "blocks": 7 * 256 // block_size}
    alone = conforming(cpu_bench(**options), lambda bench: compute(bench, together=False))
    for threads in (1, 3):
        assert compute(cpu_bench(threads, **options), together=True).tobytes() == alone.tobytes()


def test_query_heads_are_divided_among_more_threads_than_there_are_kv_heads():
    def compute(bench):
        steps = [[(0, range(70))], *([(0, [position])] for position in range(70, 73))]
        return attend_in_steps(bench, bench.attention(12, 2, 24, sinks=True), steps)

    layer = cpu_bench().attention(12, 2, 24)
    assert [head_splits(layer, 1, threads) for threads in (2, 3, 5, 64)] == [1, 2, 3, 6]
    whole = conforming(cpu_bench(2), compute)
    assert all(compute(cpu_bench(threads)).tobytes() == whole.tobytes() for threads in (3, 5, 12))


def test_each_querys_own_bias_and_sink(bench):
    def compute(own, steps):
        basis = BiasBasis(values=own.backend.vector(normal(5 * 11)), functions=5, reach=11)
        layer = own.attention(4, 2, 24, rotary=0, bias_basis=basis)

        def function(ops, x):
            q, k, v, sinks, weights = split(ops, x, 96, 48, 48, 4, 20)
            return ops.attend(q, k, v, layer, sinks, weights)

        stage, x = own.stage(function, 216), normal(80, 216)
        return np.vstack([stage(x[rows], spans=[Span(rows, range(20))]) for rows in steps])

    found = bench.assert_conforms(lambda own: compute(own, [range(80)]))
    assert (compute(bench, [range(13), range(13, 79), range(79, 80)]) == found).all()


@pytest.mark.parametrize("window", [None, 9])
def test_a_two_way_run(bench, window):
    def compute(own, steps, run=range(57, 70)):
        layer = own.attention(4, 2, 24, window=window, has_two_way_runs=True)
        stage, x = own.stage(lambda ops, x: attend(ops, x, layer), 192), normal(80, 192)
        return np.vstack([stage(x[at], spans=[Span(at, range(20), two_way=run)]) for at in steps])

    found = bench.assert_conforms(lambda own: compute(own, [range(80)]))
    assert (compute(bench, [range(57), range(57, 70), range(70, 80)]) == found).all()
    is_changed = (compute(bench, [range(80)], range(0)) != found).any(1)
    assert np.flatnonzero(is_changed).tolist() == list(range(57, 69))
