"""samebits beside llama.cpp on the very same GGUF files: speed, and samebits' peak memory."""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path

from common import HERE, SAMEBITS, alternate, json_of, ratio

from samebits.util import host

CASES = ("prefill", "decode 1", "decode 16")
PEAK = """
import json, re, sys, time
from samebits import LLM, SamplingParams
began = time.perf_counter()
llm = LLM(sys.argv[1])
seconds = time.perf_counter() - began
llm.generate({"prompt_token_ids": list(range(240))}, SamplingParams(ignore_eos=True))
print(json.dumps([seconds, 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of the environment that has llama.cpp")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--context", type=int, default=16)
    given, threads = parser.parse_args(), host.usable_cores()
    for file in given.files:
        own = ["--context", given.context, "--repeats", 1, "--batch", 1, 16, "--json"]
        own += ["--no-enable-prefix-caching", "--max-num-batched-tokens", 512]
        theirs = ["llama.cpp", file, given.context, threads, 1, 512, 1, 16]
        contestants = {
            "samebits": partial(json_of, *SAMEBITS, "bench", file, *own),
            "llama.cpp": partial(json_of, given.peers, HERE / "peers/measure.py", *theirs),
        }
        runs = alternate(contestants, given.rounds)
        for case in CASES:
            rates = [[run[case] for run in runs[name]] for name in contestants]
            medians = " against ".join(f"{statistics.median(x):.1f}" for x in rates)
            print(f"{file.name} {case}: {medians}, a ratio of {ratio(*rates):.2f}", flush=True)
        seconds, peak = json_of(sys.executable, "-c", PEAK, file)
        size = file.stat().st_size
        print(
            f"{file.name}: {size / 1e6:.0f} MB, loaded in {seconds:.1f} s, peak {peak / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
