"""The cost of ranks: two ranks of one thread against one process of two threads.

It then fits a model of a step's time to those measurements, for sizes that were not measured. Run
it in a network namespace, unless you trust the machine's network.
"""

import argparse
import math
import statistics
from functools import partial

from common import LARGE, alternate, ratio

from samebits import LLM
from samebits.tools.bench import decode_rate, prefill_rate

LAYOUTS = {
    "one": {"threads": 2},
    "tensor": {"threads": 1, "tensor_parallel_size": 2},
    "pipeline": {"threads": 1, "pipeline_parallel_size": 2},
}
CASES = {  # each is a short turn, so that all layouts meet the same noise
    "prefill": partial(prefill_rate, length=192),
    "decode 1": partial(decode_rate, size=1, context=16, steps=10),
    "decode 16": partial(decode_rate, size=16, context=1, steps=7),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    usual = {"max_num_batched_tokens": 512, "enable_prefix_caching": False, "max_model_len": 1024}
    engines = {name: LLM(given.model, **usual, **options) for name, options in LAYOUTS.items()}
    for case, rate in CASES.items():
        contestants = {name: partial(rate, llm) for name, llm in engines.items()}
        alternate(contestants, 1)  # the weights take the form that suits this load
        runs = alternate(contestants, given.rounds)
        for name in ("tensor", "pipeline"):
            rates = ", ".join(f"{statistics.median(runs[x]):.1f}" for x in (name, "one"))
            print(f"{case}, {name}: {ratio(runs[name], runs['one']):.2f}x ({rates})", flush=True)
        modelled = (speed_up(ratio(runs["tensor"], runs["one"]), x) for x in (2, 4, 8, 16))
        print("  a model of 2, 4, 8 and 16 tensor ranks:", *(f"{x:.1f}" for x in modelled))
    for name in ("tensor", "pipeline"):
        weights = engines[name].engine.parts.weights
        share = max(weights.backend.weight_bytes()) / weights.loader.bytes
        print(f"{name}: a rank holds up to {share:.2f} of the weights")


def speed_up(measured, ranks):
    """A model of tensor ranks that each bring their own cores and memory, against one of them.

    Two ranks take half of one's time, and an overhead. That overhead is taken to grow with the
    logarithm of the ranks, as the rounds of a gather do.
    """
    overhead = max(1 / measured - 1, 0) / 2
    return 1 / (1 / ranks + overhead * math.log2(ranks))


if __name__ == "__main__":
    main()
