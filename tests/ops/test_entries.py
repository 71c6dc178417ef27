"""Latent attention, indexers and pools. Unwritten cache slots are NaN, so reading one shows."""

import numpy as np
import pytest
from support.ops import SLOTS, Span, cpu_bench, normal

from samebits.backends.entries import Entries, EntryAttention, Indexer, PositionPool
from samebits.layers.recurrent import split


def indexer(heads=3, dim=18, every=1, top=9):
    return Indexer(heads=heads, keys=Entries(width=dim, every=every, is_float32=True), top=top)


def attention(bench, heads, entries, key_dim, value_dim, sinks=False, **others):
    """A function of one input, which holds all that the layer reads, and that input's width."""
    sizes = {"heads": heads, "entries": entries, "key_dim": key_dim, "value_dim": value_dim}
    sinks = bench.backend.vector(normal(heads)) if sinks else None
    layer = EntryAttention(**sizes, scale=key_dim**-0.5, sinks=sinks, **others)
    chooser, width = layer.indexer or indexer(), entries.heads * entries.width
    dim = chooser.keys.width
    widths = heads * key_dim, width, width, chooser.heads * dim, chooser.heads, dim

    def function(ops, x):
        q, own, pooled, *choosing = split(ops, x, *widths)
        selection = ops.select(*choosing, chooser) if layer.indexer else None
        return ops.attend_to_entries(q, own, layer, selection, pooled if layer.pooled else None)

    return function, sum(widths)


def pool(bench, every, gated=False, overlaps=False):
    gates = bench.backend.vector(normal(every * 21 * (1 + overlaps))) if gated else None
    layer = PositionPool.of(21, every, gates, overlaps)
    return lambda ops, x: ops.pool(x, layer), layer.rows.width


LAYERS = {
    "latent": lambda bench: attention(bench, 5, Entries(width=47), 47, 37),
    "chosen positions": lambda x: attention(x, 2, Entries(width=47), 47, 37, indexer=indexer()),
    "chosen pools of positions": lambda bench: attention(
        bench, 6, Entries(width=48, heads=2), 24, 24, indexer=indexer(every=4, top=3)
    ),
    "a window and all pools": lambda bench: attention(
        bench, 3, Entries(width=24, window=7), 24, 24, True, pooled=Entries(width=24, every=8)
    ),
    "a window and chosen pools": lambda bench: attention(
        *(bench, 3, Entries(width=24, window=7), 24, 24, True),
        pooled=Entries(width=24, every=4),
        indexer=indexer(every=4, top=3),
    ),
    "means": lambda bench: pool(bench, 4),
    "gated pools": lambda bench: pool(bench, 8, gated=True),
    "overlapping pools": lambda bench: pool(bench, 4, gated=True, overlaps=True),
}


def in_chunks(bench, make_layer, length, size):
    """The rows of two sequences, which go side by side in chunks."""
    function, width = make_layer(bench)
    stage, x = bench.stage(function, width), normal(2, length, width).astype("f2").astype("f4")
    tables, found = np.random.default_rng(0).permutation(bench.blocks).reshape(2, -1), []
    for start in range(0, length, size):
        rows = range(start, min(start + size, length))
        spans = [Span(rows, tables[seq], kv_layer=2 * seq) for seq in range(2)]
        found.append(stage(x[:, rows].reshape(-1, width), spans=spans).reshape(2, len(rows), -1))
    return np.concatenate(found, 1)


@pytest.mark.parametrize("name", LAYERS)
def test_any_chunks_give_the_bits_of_one_span(make_bench, name):
    bench = make_bench()
    length, sizes = (150, (1, 3, 150)) if bench.backend.name == "cpu" else (19, (19,))
    found = bench.assert_conforms(lambda own: in_chunks(own, LAYERS[name], length, 11))
    for size in sizes:
        assert (in_chunks(make_bench(), LAYERS[name], length, size) == found).all()


def test_threads_that_share_a_rows_stripes_give_the_bits_of_one_thread():
    """The context is longer than one chunk for every stripe."""
    x, found = normal(4400, 2 * 16 + 2 * 16 + 3 * 18 + 3 + 18), []
    for threads in (1, 3):
        bench = cpu_bench(threads, blocks=1100)
        stage = bench.stage(*attention(bench, 2, Entries(width=16), 16, 16))
        whole = stage(x, spans=[Span(range(4400), range(1100))])
        found += [whole[-1], stage(x[-1:], spans=[Span([4399], range(1100))])[0]]
    assert all((row == found[0]).all() for row in found)
    keys = x[:, 32:48].astype(float)
    weights = np.exp(keys @ x[-1, :16] / 4)
    assert found[0][:16] == pytest.approx(weights @ keys / weights.sum(), abs=1e-5)


def test_ties_go_to_the_lowest_positions(bench):
    layer, merits = indexer(heads=1, dim=1, top=3), [-1, 2, -3, 1, 2, 1, 1]
    chosen = bench.run(
        lambda ops, q, keys: ops.select(q, None, keys, layer),
        np.ones((7, 1), np.float32),
        np.array(merits, np.float32)[:, None],
        spans=[Span(range(7), range(2))],
    )
    assert chosen.tolist()[:2] == [[0, -1, -1], [0, 1, -1]]
    assert chosen.tolist()[3:] == [[0, 1, 3], [1, 3, 4], [1, 3, 4], [1, 3, 4]]


def test_past_its_size_a_selection_alone_is_read(bench):
    chooser = indexer(heads=1, dim=1, top=2)
    layer = EntryAttention(
        heads=1, entries=Entries(width=4), key_dim=4, value_dim=4, scale=1.0, indexer=chooser
    )

    def function(ops, ones, merits, entries):
        selection = ops.select(ops.columns(ones, 0, 1), None, merits, chooser)
        return ops.attend_to_entries(ones, entries, layer, selection)

    entries, merits = np.full((9, 4), np.nan, np.float32), np.zeros((9, 1), np.float32)
    entries[[2, 5]], merits[[2, 5]] = 3, 1
    spans = [Span(range(9), range(SLOTS // 4))]
    assert (bench.run(function, np.ones((9, 4), "f"), merits, entries, spans=spans)[5:] == 3).all()
