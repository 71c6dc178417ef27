"""Decode speed of 16 samples behind a long prompt, over their speed behind a short one.

python benchmarks/shared_prefix.py [MODEL...]
"""

import argparse
import statistics
import time

import numpy as np
from common import LARGE, SMALL, ratio

from samebits import LLM, SamplingParams

SAMPLES, STEPS = 16, 8
LENGTHS = {"short": 16, "long": 2000}


def decode_rate(llm, prompt):
    """Tokens a second, at the median step. The prompt comes from the cache after its first use."""
    params = SamplingParams(n=SAMPLES, max_tokens=None, seed=0, ignore_eos=True)
    engine, seconds = llm.engine, []
    engine.add_request("samples", prompt, params)
    while len(seconds) < STEPS:
        began = time.perf_counter()
        engine.step()
        if engine.last_step.grants == {"samples": SAMPLES}:
            seconds.append(time.perf_counter() - began)
    engine.abort_request("samples")
    return SAMPLES / statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALL, LARGE])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    random = np.random.default_rng(0)
    prompts = {name: random.integers(100, 20000, n).tolist() for name, n in LENGTHS.items()}
    for model in given.models:
        with LLM(model) as llm:
            rates = {name: [] for name in prompts}
            for _ in range(given.rounds):
                for name, prompt in prompts.items():
                    rates[name].append(decode_rate(llm, prompt))
        medians = ", ".join(f"{name} {statistics.median(x):.1f}" for name, x in rates.items())
        print(f"{model}: {ratio(rates['long'], rates['short']):.2f} ({medians} tokens/s)")


if __name__ == "__main__":
    main()
