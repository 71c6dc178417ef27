"""What a prepared file saves at a start, and what mapping costs a decode."""

import argparse
import os
import statistics
import subprocess
import tempfile
from functools import partial

from common import HERE, SAMEBITS, alternate, ratio, seconds_of

from samebits import LLM
from samebits.tools.bench import decode_rate


def first_token(model, *flags, source=HERE.parent / "src"):
    """The seconds from the command to its end, which follows its only token."""
    command = [*SAMEBITS, "generate", model, "Why is the sky blue?", "--max-tokens", "1", *flags]
    quiet = {"stdin": subprocess.DEVNULL, "capture_output": True, "check": True}
    return seconds_of(
        partial(subprocess.run, command, env=os.environ | {"PYTHONPATH": str(source)}, **quiet)
    )


def starts(model, commit, prepared, rounds):
    with tempfile.TemporaryDirectory() as folder:
        tree = subprocess.check_output(["git", "archive", commit, "src"], cwd=HERE.parent)
        subprocess.run(["tar", "x", "-C", folder], input=tree, check=True)
        sides = {
            commit: partial(first_token, model, source=f"{folder}/src"),
            "unprepared": partial(first_token, model, "--no-map-weights"),
            "prepared": partial(first_token, model, "--map-weights", "--prepared-dir", prepared),
        }
        alternate(sides, 1)  # compiles the kernels, and prepares the file
        runs = alternate(sides, rounds)
    for name, seconds in runs.items():
        print(
            f"{name}: {statistics.median(seconds):.2f} s, {ratio(seconds, runs[commit]):.2f} of {commit}'s"
        )


def decodes(model, prepared, rounds):
    engines = {
        x: LLM(model, map_weights=x, prepared_dir=prepared, max_num_batched_tokens=512)
        for x in (True, False)
    }
    for streams in (1, 16):
        sides = {x: partial(decode_rate, llm, streams, 4, 6) for x, llm in engines.items()}
        runs = alternate(sides, rounds)
        print(f"decode of {streams}, mapped ÷ copied: {ratio(runs[True], runs[False]):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("commit", help="the release that starts are compared with")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as prepared:
        starts(given.model, given.commit, prepared, given.rounds)
        decodes(given.model, prepared, 3 * given.rounds)
