"""What `--record` costs a server, and how long a large record takes to list and search."""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from common import SAMEBITS, SMALL, alternate, output_of, seconds_of, serving

from samebits import LLM, SamplingParams
from samebits.journal.database import Database
from samebits.journal.listing import find_episodes
from samebits.journal.reading import Reader
from samebits.journal.writing import add_step
from samebits.tools.bench import random_text
from samebits.tools.endpoint import Endpoint


def throughput(folder, rounds):
    def seconds(endpoint, streams):
        with ThreadPoolExecutor(streams) as pool:
            prompts = [random_text(32) for _ in range(streams)]
            return seconds_of(list, pool.map(partial(endpoint.complete, max_tokens=64), prompts))

    with serving(SMALL) as (plain, *_), serving(SMALL, "--record", folder) as (recording, *_):
        for streams in (1, 16):
            runs = alternate(
                {url: partial(seconds, Endpoint(url), streams) for url in (plain, recording)},
                rounds,
            )
            costs = [b / a - 1 for a, b in zip(runs[plain], runs[recording], strict=True)]
            low, middle, high = statistics.quantiles(costs)
            print(
                f"{streams} streams: recording costs {middle:.1%} (quartiles {low:.1%} to {high:.1%})"
            )


def listing(folder, steps):
    """Copies of one real step, each with its own question: in episodes of one step, and of ten."""
    with LLM(SMALL, record=folder / "one") as llm:
        llm.chat(
            [{"role": "user", "content": random_text(40)}],
            SamplingParams(max_tokens=64),
            use_tqdm=False,
        )
    with (reader := Reader(Database.open(folder / "one"))).database.reading() as connection:
        [[name]] = find_episodes(connection, "id")
    [placed] = reader.steps(name)
    for length in (1, 10):
        database = Database.create(record := folder / str(length), 2**40)
        with database.writing() as connection:
            for index in range(steps):
                if index % length == 0:
                    messages = []
                messages += [{"role": "user", "content": f"{index} {random_text(40)}"}]
                add_step(
                    connection,
                    replace(placed.step, source=placed.step.source | {"messages": messages}),
                    None,
                )
                messages += [placed.step.answers[0].message]
        database.close()
        size = sum(path.stat().st_size for path in record.iterdir())
        print(f"{steps} steps in episodes of {length}: {size / 1e6:.0f} MB")
        for flags in ([], ["--json"], ["--grep", "rm -rf"]):
            command = partial(output_of, *SAMEBITS, "episodes", record, *flags)
            print(
                f"  episodes {' '.join(flags)}: {statistics.median(seconds_of(command) for _ in range(5)):.2f} s"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25, help="0 leaves the servers out")
    parser.add_argument("--steps", type=int, default=100_000, help="0 leaves the listing out")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.rounds:
            throughput(Path(folder, "served"), given.rounds)
        if given.steps:
            listing(Path(folder), given.steps)
