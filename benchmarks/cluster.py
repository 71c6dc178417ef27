"""What the Ray hop costs, what prefix routing gains, and what a hand-over moves.

Ray queries cloud metadata addresses as it starts, so this runs only where there is no way out:

    unshare --net sh -c 'ip link set lo up && python benchmarks/cluster.py'
"""

import argparse
import contextlib
import os
import random
import re
import statistics
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from common import SMALL, alternate, ratio, seconds_of, serving

from samebits.tools.endpoint import Endpoint

ROUNDS = 3
STREAMS, TOKENS = 16, 64
PROCESSES = {"proxy": "ProxyActor", "ingress": ":ingress", "replica": ":decode"}


def prompt(length, source=random):
    return source.choices(range(100, 40000), k=length)


def many_streams(endpoint):
    with ThreadPoolExecutor(STREAMS) as pool:
        return list(pool.map(lambda _: endpoint.complete(prompt(32), TOKENS), range(STREAMS)))


def timings(endpoint):
    firsts = [endpoint.complete(prompt(8), 1) for _ in range(9)]
    chunks = endpoint.complete(prompt(8), TOKENS).chunks
    return {
        "first token, ms": 1000 * statistics.median(x.chunks[0] - x.sent for x in firsts),
        "one stream, tokens/s": (TOKENS - 1) / (chunks[-1] - chunks[0]),
        f"{STREAMS} streams, tokens/s": STREAMS * TOKENS / seconds_of(many_streams, endpoint),
    }


def cpu_seconds(title):
    """The CPU time of the Ray workers in this network namespace whose title holds `title`."""
    ticks, namespace = 0, os.readlink("/proc/self/ns/net")
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            name = (folder / "cmdline").read_text()
            ours = os.readlink(folder / "ns/net") == namespace
            if ours and name.startswith("ray::") and title in name:
                ticks += sum(map(int, (folder / "stat").read_text().split(")")[-1].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def hop(model):
    with serving(model) as (alone, *_), serving(model, "--replicas", 1) as (ray, *_):
        endpoints = {"alone": Endpoint(alone), "ray": Endpoint(ray)}
        results = alternate({k: lambda x=x: timings(x) for k, x in endpoints.items()}, ROUNDS + 1)
        for name in results["ray"][0]:
            ours, theirs = ([x[name] for x in results[k][1:]] for k in ("ray", "alone"))
            medians = f"{statistics.median(theirs):.1f} alone, {statistics.median(ours):.1f} on Ray"
            print(f"{name}: {medians}, {ratio(ours, theirs):.2f}x")

        before = {name: cpu_seconds(title) for name, title in PROCESSES.items()}
        chunks = sum(len(x.chunks) for _ in range(2) for x in many_streams(endpoints["ray"]))
        print(f"{2 * STREAMS * TOKENS / chunks:.1f} tokens in a chunk")
        for name, title in PROCESSES.items():
            each = (cpu_seconds(title) - before[name]) / chunks
            print(f"{name} process: {1000 * each:.2f} ms of CPU a chunk")


def converse(endpoint, seed):
    """Six turns after a system prompt that all share. Returns each turn's usage."""
    source, tokens, usages = random.Random(seed), prompt(64, random.Random("system")), []
    for _ in range(6):
        tokens += prompt(48, source)
        body = {"prompt": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        response = endpoint.post("/completions", body | {"max_tokens": 16})
        tokens += response["choices"][0]["token_ids"]
        usages.append(response["usage"])
    return usages


def hit_rate(endpoint, seeds):
    with ThreadPoolExecutor(8) as pool:
        turns = [x for usages in pool.map(lambda s: converse(endpoint, s), seeds) for x in usages]
    hits = sum(x["prompt_tokens_details"]["cached_tokens"] for x in turns)
    return hits / sum(x["prompt_tokens"] for x in turns)


def routing(model):
    for policy in ("prefix", "random"):
        with serving(model, "--replicas", 4, "--routing", policy) as (url, *_):
            print(
                f"{policy} routing: {hit_rate(Endpoint(url), range(16)):.1%} of prompt tokens hit"
            )


def handover(model, length=1024):
    with serving(model, "--prefill-replicas", 1) as (url, *_):
        runs = [Endpoint(url).complete(prompt(length), 16) for _ in range(ROUNDS + 1)][1:]
        metrics = urllib.request.urlopen(f"{url}/metrics").read().decode()
    size, tokens = (
        sum(map(float, re.findall(rf"^samebits:snapshot_{name}_total\S+ (\S+)", metrics, re.M)))
        for name in ("bytes", "tokens")
    )
    assert tokens == (ROUNDS + 1) * length, "a prompt was not handed over"
    gaps = [[b - a for a, b in pairwise(x.chunks)] for x in runs]
    delay = statistics.median(x[0] - statistics.median(x[1:]) for x in gaps)
    prefill = statistics.median(x.chunks[0] - x.sent for x in runs)
    print(f"snapshot: {size / tokens:.0f} bytes a token")
    print(f"{length} tokens: first token after {prefill:.2f} s; the second {delay:.3f} s late")


def main():
    parts = {part.__name__: part for part in (hop, routing, handover)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        sys.exit(__doc__)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.model)


if __name__ == "__main__":
    main()
