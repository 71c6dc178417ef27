"""What a model loses beside idle and busy models, and how much memory unloading gives back."""

import argparse
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from common import LARGE, SMALL, alternate, memory_of, ratio, seconds_of, serving

from samebits.tools.bench import random_text
from samebits.tools.endpoint import Endpoint

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
OTHERS = (f"embed={EMBEDDER}", f"rerank={RERANKER}")


def seconds(endpoints):
    """The time for one stream from each endpoint, all at once."""
    with ThreadPoolExecutor(len(endpoints)) as pool:
        return seconds_of(list, pool.map(lambda x: x.complete(random_text(32), 64), endpoints))


def load_others(url):
    Endpoint(url, "embed").post("/embeddings", {"input": "a"})
    Endpoint(url, "rerank").post("/rerank", {"query": "a", "documents": ["b"]})


def report(title, these, those):
    low, _, high = statistics.quantiles(a / b for a, b in zip(these, those, strict=True))
    print(f"{title}: {ratio(these, those):.2f} (quartiles {low:.2f} to {high:.2f})", flush=True)


def beside_idle_models(rounds):
    with serving(SMALL) as (alone, *_), serving(f"chat={SMALL}", *OTHERS) as (shared, *_):
        load_others(shared)
        for streams in (1, 16):
            sides = {url: partial(seconds, [Endpoint(url)] * streams) for url in (alone, shared)}
            alternate(sides, 1)
            runs = alternate(sides, rounds)
            report(f"{streams} streams beside two idle models ÷ alone", runs[alone], runs[shared])


def beside_a_busy_model(rounds):
    with serving(f"a={SMALL}", f"b={SMALL}") as (url, *_):
        both = [Endpoint(url, name) for name in "ab"]
        seconds(both)
        sides = {"turns": lambda: sum(seconds([x]) for x in both), "once": partial(seconds, both)}
        runs = alternate(sides, rounds)
        report("two busy models at once ÷ one after the other", runs["turns"], runs["once"])


def family_memory(pid):
    """The resident bytes of a process and of all that it has started."""
    children = (x.read_text().split() for x in Path(f"/proc/{pid}/task").glob("*/children"))
    return memory_of(pid) + sum(family_memory(child) for found in children for child in found)


def unloading(model, cycles):
    with serving(f"chat={model}", *OTHERS, "--unload-after", "3s") as (url, process, log):
        print(f"before any load: {family_memory(process.pid) / 1e6:.0f} MB")
        for cycle in range(1, cycles + 1):
            took, loaded = seconds([Endpoint(url, "chat")]), family_memory(process.pid)
            while len(re.findall("Unloaded chat", log.read_text())) < cycle:
                time.sleep(0.2)
            time.sleep(1)
            print(
                f"cycle {cycle}: {loaded / 1e6:.0f} MB loaded, "
                f"{family_memory(process.pid) / 1e6:.0f} MB unloaded; {took:.1f} s with the load"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--cycles", type=int, default=4)
    parser.add_argument("--model", default=LARGE, help="the model that is unloaded")
    given = parser.parse_args()
    beside_idle_models(given.rounds)
    beside_a_busy_model(given.rounds)
    unloading(given.model, given.cycles)
