"""This tree against an earlier commit: prefill, single decode and the first compile."""

import argparse
import os
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from common import HERE, SAMEBITS, SMALL, alternate, json_of, output_of, ratio, seconds_of


def speeds(source):
    flags = ["--batch", 1, "--steps", 200, "--repeats", 5, "--max-num-batched-tokens", 512]
    with mock.patch.dict(os.environ, PYTHONPATH=str(source)):
        return json_of(*SAMEBITS, "bench", SMALL, *flags, "--no-enable-prefix-caching", "--json")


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
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", arguments.commit, "src"], cwd=HERE.parent
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources = {"now": HERE.parent / "src", "then": Path(folder, "src")}
        for measure in (speeds, first_token):
            runs = alternate({k: partial(measure, x) for k, x in sources.items()}, arguments.rounds)
            for name in runs["now"][0]:
                now, then = ([run[name] for run in runs[side]] for side in sources)
                medians = f"{statistics.median(now):.1f} against {statistics.median(then):.1f}"
                print(f"{name}: {medians}, a ratio of {ratio(now, then):.3f}", flush=True)


if __name__ == "__main__":
    main()
