"""Few-shot tasks in lm-evaluation-harness and Inspect: samebits beside their transformers back ends.

It needs the extras lm-eval and inspect, with PyTorch and transformers. Each figure is a whole command.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import HERE, SMALL, alternate, output_of, ratio, seconds_of

TASKS = HERE / "harness"


def lm_eval(model, backend):
    options = {"samebits": ["--model_args", f"pretrained={model}"]}
    options["hf"] = ["--model_args", f"pretrained={model},dtype=float32", "--batch_size", 8]
    command = [sys.executable, "-m", "samebits.lm_eval", "--model", backend, "--device", "cpu"]
    with tempfile.TemporaryDirectory() as folder:
        command += [*options[backend], "--tasks", TASKS / "few_shot.yaml", "--output_path", folder]
        seconds = seconds_of(output_of, *command)
        results = json.loads(next(Path(folder).glob("*/results_*.json")).read_text())
    return seconds, results["results"]["few_shot"]["acc,none"]


def inspect(model, backend):
    options = {"samebits": [], "hf": ["-M", "do_sample=false", "-M", "dtype=float32"]}
    command = [
        sys.executable,
        "-m",
        "inspect_ai",
        "eval",
        os.path.relpath(TASKS / "few_shot_inspect.py"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        command += ["--model", f"{backend}/{model}", *options[backend], "--log-dir", folder]
        seconds = seconds_of(output_of, *command, "--log-format", "json")
        log = json.loads(next(Path(folder).glob("*.json")).read_text())
    return seconds, log["results"]["scores"][0]["metrics"]["accuracy"]["value"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    os.chdir(HERE.parent)
    for harness in (lm_eval, inspect):
        contestants = {x: partial(harness, given.model, x) for x in ("samebits", "hf")}
        runs = alternate(contestants, given.rounds)
        seconds = {name: [x for x, _ in results] for name, results in runs.items()}
        for name, results in runs.items():
            print(
                f"{harness.__name__}, {name}: {statistics.median(seconds[name]):.1f} s, accuracy {results[0][1]:.3f}"
            )
        print(f"  {ratio(seconds['hf'], seconds['samebits']):.1f}x as fast", flush=True)
