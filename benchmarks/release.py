"""This tree against an earlier commit: prefill, single decode and the first compile."""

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

from common import HERE, SAMEBITS, SMALL, alternate, output_of, ratio, seconds_of

# It uses only the public interface, and measures once for each line that it is sent.
WORKER = f"""
import json, statistics, sys, time
from samebits import LLM, SamplingParams
engine = LLM({SMALL!r}, max_num_batched_tokens=512, enable_prefix_caching=False).engine
params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)

def step_seconds(length, steps):
    engine.add_request("a", {{"prompt_token_ids": list(range(length))}}, params)
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - began)
    engine.abort_request("a")
    return statistics.median(seconds)

for _ in sys.stdin:
    rates = {{"prefill": 512 / step_seconds(512, 1), "single decode": 1 / step_seconds(128, 31)}}
    print(json.dumps(rates), flush=True)
"""
TURNS = 8  # of each pair of workers. Turns of about a second meet the same noise.


def speeds(sources):
    def ask(worker):
        print(file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    with contextlib.ExitStack() as stack:
        contestants = {}
        for side, source in sources.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            environment = os.environ | {"PYTHONPATH": str(source)}
            worker = subprocess.Popen([sys.executable, "-c", WORKER], env=environment, **pipes)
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
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", arguments.commit, "src"], cwd=HERE.parent
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources = {"now": HERE.parent / "src", "then": Path(folder, "src")}
        rounds = [speeds(sources) for _ in range(arguments.rounds)]
        report({side: [run for runs in rounds for run in runs[side]] for side in sources})
        compiles = {side: partial(first_token, source) for side, source in sources.items()}
        report(alternate(compiles, arguments.rounds))


if __name__ == "__main__":
    main()
