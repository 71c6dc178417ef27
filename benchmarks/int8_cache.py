"""The int8 cache against the default: its size, and the speed of decoding at a long context."""

import argparse
from array import array
from functools import partial

from common import LARGE, alternate, ratio, seconds_of

from samebits import LLM
from samebits.execution.flight import Flight

BLOCK, FILLED = 16, 64  # the tokens in a block, and those that are really computed


def decoder(model, kind, streams, context):
    """A function that times a decode step, and a block's bytes.

    Prefills this long would take many minutes, so each stream's blocks are copies of a few.
    """
    each = context // BLOCK + 1
    llm = LLM(
        model,
        kv_cache_dtype=kind,
        num_blocks=streams * each,
        max_model_len=each * BLOCK,
        pack_weights=True,
    )
    runner = llm.engine.parts.executor.runner
    [cache], tables = (
        runner.caches.kv.values(),
        [array("i", range(x * each, (x + 1) * each)) for x in range(streams)],
    )

    def step(tokens, start, tables):
        depths = [1] * len(tokens)
        flights = [
            Flight(
                tokens=tokens,
                start=start,
                tables={None: x},
                depths=depths,
                first_wanted=len(tokens) - 1,
            )
            for x in tables
        ]
        llm.engine.parts.executor.runner.logits(runner.run(flights)[1])

    step(list(range(100, 100 + FILLED)), 0, tables[:1])
    for block in range(FILLED // BLOCK, streams * each):
        cache.write([block], cache.read([block % (FILLED // BLOCK)]))
    return partial(seconds_of, step, [100], context, tables), cache.spec.block_bytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--context", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    (usual, usual_bytes), (small, small_bytes) = (
        decoder(given.model, kind, given.streams, given.context) for kind in ("auto", "int8")
    )
    runs = alternate({"auto": usual, "int8": small}, given.rounds)
    rates = ", ".join(
        f"{name} {given.streams / sorted(x)[len(x) // 2]:.1f}" for name, x in runs.items()
    )
    print(
        f"{small_bytes / usual_bytes:.2f} of the bytes, and {ratio(runs['auto'], runs['int8']):.2f} times the speed ({rates} tokens/s)"
    )
