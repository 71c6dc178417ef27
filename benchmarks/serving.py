"""A long prompt landing on running streams, and what HTTP costs."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from random import choices

from common import SMALL, alternate, ratio, seconds_of, serving

from samebits import LLM, SamplingParams
from samebits.tools.endpoint import Endpoint, Timing

ROUNDS = 5


def prompt(length):
    return choices(range(100, 40000), k=length)


def first_token(timing):
    return timing.chunks[0] - timing.sent


def landing(endpoint):
    """Times as shares of the long prompt's time alone, which is taken before and after."""
    alone = [first_token(endpoint.complete(prompt(1500), 1))]
    streams = [Timing() for _ in range(3)]
    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(endpoint.complete, prompt(20), 150, x) for x in streams]
        while min(len(x.chunks) for x in streams) < 10:
            time.sleep(0.01)
        coming = pool.submit(endpoint.complete, prompt(1500), 1)
        time.sleep(0.02)
        short, long = endpoint.complete(prompt(10), 1), coming.result()
    assert all(x.result().chunks[-1] > long.chunks[0] for x in running), "a stream ended early"
    alone.append(first_token(endpoint.complete(prompt(1500), 1)))
    gap = max(b - a for x in streams for a, b in pairwise(x.chunks))
    times = {
        "longest gap": gap,
        "short prompt": first_token(short),
        "long prompt": first_token(long),
    }
    unit = statistics.mean(alone)
    return {"seconds alone": unit} | {name: x / unit for name, x in times.items()}


def over_http(endpoint):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: endpoint.complete(prompt(32), 96), range(16)))


def in_process(llm):
    params = SamplingParams(max_tokens=96, temperature=1, ignore_eos=True)
    llm.generate([{"prompt_token_ids": prompt(32)} for _ in range(16)], params, use_tqdm=False)


def main():
    with serving(SMALL) as (url, _, _), LLM(SMALL) as llm:
        endpoint = Endpoint(url)
        over_http(endpoint)
        in_process(llm)
        rounds = [landing(endpoint) for _ in range(ROUNDS)]
        for name in rounds[0]:
            values = sorted(x[name] for x in rounds)
            print(
                f"{name:<16}{statistics.median(values):.3f} ({values[0]:.3f} to {values[-1]:.3f})"
            )
        ways = {
            "http": lambda: seconds_of(over_http, endpoint),
            "llm": lambda: seconds_of(in_process, llm),
        }
        times = alternate(ways, ROUNDS)
        print(
            f"HTTP throughput over LLM.generate, 16 streams: {ratio(times['llm'], times['http']):.2f}"
        )


if __name__ == "__main__":
    main()
