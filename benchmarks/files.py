"""samebits beside llama.cpp and ik_llama.cpp on the very same GGUF files: speed, and peak memory."""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import HERE, SAMEBITS, alternate, json_of, ratio

from samebits.util import host

CASES = ("prefill", "decode 1", "decode 16")
PEAK = """
import json, re, sys, time
from samebits import LLM, SamplingParams
began = time.perf_counter()
llm = LLM(sys.argv[1], map_weights=False)
seconds = time.perf_counter() - began
llm.generate({"prompt_token_ids": list(range(240))}, SamplingParams(ignore_eos=True))
print(json.dumps([seconds, 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of the environment that has llama.cpp")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--ik", help="the path of ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--context", type=int, default=16)
    given, threads = parser.parse_args(), host.usable_cores()
    peers = {"llama.cpp": "llama.cpp"} | ({"ik_llama.cpp": given.ik} if given.ik else {})
    for file in given.files:
        with tempfile.TemporaryDirectory() as prepared:
            own = ["--context", given.context, "--repeats", 1, "--batch", 1, 16, "--json"]
            own += ["--no-enable-prefix-caching", "--max-num-batched-tokens", 512]
            own += ["--map-weights", "--prepared-dir", prepared]
            contestants = {"samebits": partial(json_of, *SAMEBITS, "bench", file, *own)}
            for name, peer in peers.items():
                theirs = [peer, file, given.context, threads, 1, 512, 1, 16]
                contestants[name] = partial(
                    json_of, given.peers, HERE / "peers/measure.py", *theirs
                )
            runs = alternate(contestants, given.rounds)
        for case in CASES:
            rates = {name: [run[case] for run in runs[name]] for name in contestants}
            medians = {name: statistics.median(x) for name, x in rates.items()}
            times = ratio(rates["samebits"], rates[max(peers, key=medians.get)])
            shown = ", ".join(f"{name} {x:.1f}" for name, x in medians.items())
            print(f"{file.name} {case}: {shown}; {times:.2f} times the best peer", flush=True)
        (seconds, peak), size = json_of(sys.executable, "-c", PEAK, file), file.stat().st_size
        print(
            f"{file.name}: {size / 1e6:.0f} MB, loaded in {seconds:.1f} s, peak {peak / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
