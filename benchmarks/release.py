"""This tree against an earlier commit: loading, memory, prefill, decode and the first compile."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from common import HERE, LARGE, SAMEBITS, SMALL, alternate, output_of, ratio, seconds_of

# It uses only the public interface, and measures once for each line that it is sent.
WORKER = """
import json, re, statistics, sys, time
from samebits import LLM, SamplingParams
model, options, prompt, context, steps = json.loads(sys.argv[1])
began = time.perf_counter()
engine = LLM(model, max_num_batched_tokens=512, enable_prefix_caching=False, **options).engine
loading = time.perf_counter() - began
params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)

def step_seconds(streams, length, skipped, steps):
    for name in range(streams):
        engine.add_request(str(name), {"prompt_token_ids": list(range(name, name + length))}, params)
    seconds = []
    for _ in range(skipped + steps):
        began = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - began)
    engine.abort_request(list(map(str, range(streams))))
    return statistics.median(seconds[skipped:])

for _ in sys.stdin:
    rates = {"prefill": prompt / step_seconds(1, prompt, 0, 1)}
    for streams in (1, 4, 16):
        length = min(context, 64 * context // streams**2)
        rates[f"decode {streams}"] = streams / step_seconds(streams, length, 1, steps)
    resident = int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1])
    print(json.dumps(rates | {"resident MB": resident / 977, "seconds to load": loading}), flush=True)
"""
SIZES = {SMALL: (512, 64, 21), LARGE: (128, 4, 5)}  # the prompt, the context, and decode steps
TURNS = 3  # of each pair of workers. Short turns meet the same noise.


def speeds(sources, model, options):
    def ask(worker):
        print(file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    with contextlib.ExitStack() as stack:
        contestants = {}
        for side, source in sources.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            environment = os.environ | {"PYTHONPATH": str(source)}
            given = json.dumps([model, options[side], *SIZES[model]])
            worker = subprocess.Popen(
                [sys.executable, "-c", WORKER, given], env=environment, **pipes
            )
            contestants[side] = partial(ask, stack.enter_context(worker))
            contestants[side]()  # loads the kernels
        return alternate(contestants, TURNS)


def report(runs):
    for name in runs["now"][0]:
        now, then = ([run[name] for run in runs[side]] for side in ("now", "then"))
        medians = f"{statistics.median(now):.1f} against {statistics.median(then):.1f}"
        print(f"{name}: {medians}, a ratio of {ratio(now, then):.3f}", flush=True)


def first_token(source):
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, PYTHONPATH=str(source), SAMEBITS_CACHE_DIR=empty),
    ):
        command = [*SAMEBITS, "generate", SMALL, "Hello", "--max-tokens", 1]
        return {"seconds to compile and answer": seconds_of(output_of, *command)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--model", choices=SIZES, default=SMALL)
    parser.add_argument("--quantization")
    parser.add_argument("--plain", action="store_true", help="this tree does not pack its weights")
    parser.add_argument("--compile", action="store_true", help="also time the first compile")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", arguments.commit, "src"], cwd=HERE.parent
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources = {"now": HERE.parent / "src", "then": Path(folder, "src")}
        shared = {"quantization": arguments.quantization}
        options = {"now": shared | {"pack_weights": not arguments.plain}, "then": shared}
        rounds = [speeds(sources, arguments.model, options) for _ in range(arguments.rounds)]
        report({side: [run for runs in rounds for run in runs[side]] for side in sources})
        if arguments.compile:
            compiles = {side: partial(first_token, source) for side, source in sources.items()}
            report(alternate(compiles, arguments.rounds))


if __name__ == "__main__":
    main()
