"""The cost of ranks: two ranks of one thread against one process of two threads.

It then fits a model of a step's time to those measurements, for sizes that were not measured. Run
it in a network namespace, unless you trust the machine's network.
"""

import argparse
import math
import statistics
from functools import partial

from common import LARGE, SAMEBITS, alternate, json_of, ratio

from samebits import LLM

LAYOUTS = {"tensor": "tensor_parallel_size", "pipeline": "pipeline_parallel_size"}
CASES = ("prefill", "decode 1", "decode 16")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    bench = [*SAMEBITS, "bench", given.model, "--context", 16, "--repeats", 1, "--batch", 1, 16]
    bench += ["--no-enable-prefix-caching", "--max-num-batched-tokens", 512, "--json"]
    contestants = {"one": partial(json_of, *bench, "--threads", 2)}
    for name, option in LAYOUTS.items():
        flags = ["--threads", 1, f"--{option.replace('_', '-')}", 2]
        contestants[name] = partial(json_of, *bench, *flags)
    runs = alternate(contestants, given.rounds)
    for name, option in LAYOUTS.items():
        with LLM(given.model, **{option: 2}) as llm:
            weights = llm.engine.parts.weights
            share = max(weights.backend.weight_bytes()) / weights.loader.bytes
        cells = []
        for case in CASES:
            ours, theirs = ([run[case] for run in runs[x]] for x in (name, "one"))
            rates = f"{statistics.median(ours):.1f}, {statistics.median(theirs):.1f}"
            cells.append(f"{ratio(ours, theirs):.2f}× ({rates})")
        print(f"| {name} | {' | '.join(cells)} | {share:.2f} |")
    for case in ("decode 1", "prefill"):
        ours, theirs = ([run[case] for run in runs[x]] for x in ("tensor", "one"))
        print(case, *(f"{n}: {speed_up(ratio(ours, theirs), n):.1f}" for n in (2, 4, 8, 16)))


def speed_up(measured, ranks):
    """A model of tensor ranks that each bring their own cores and memory, against one of them.

    Two ranks take half of one's time, and an overhead. That overhead is taken to grow with the
    logarithm of the ranks, as the rounds of a gather do.
    """
    overhead = max(1 / measured - 1, 0) / 2
    return 1 / (1 / ranks + overhead * math.log2(ranks))


if __name__ == "__main__":
    main()
