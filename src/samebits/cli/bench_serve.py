"""`samebits bench serve`: a load generator for any OpenAI-style server."""

import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from cyclopts import Parameter

from ..util import checks

# Common words, so that nearly every tokenizer makes one token of each.
WORDS = "the of and to in that it was for on are as with they at be this from have or by one had"


def random_text(words: int) -> str:
    return " ".join(random.choices(WORDS.split(), k=words))


def serve(
    *,
    url: str = "http://127.0.0.1:8000",
    model: str | None = None,
    api_key: str | None = None,
    requests: int = 32,
    concurrency: int = 16,
    prompt_tokens: int = 128,
    output_tokens: int = 64,
    as_json: Annotated[bool, Parameter(name="--json", negative=())] = False,
) -> None:
    """Load an OpenAI-style server with streamed completions; report throughput and latency.

    Parameters
    ----------
    model
        Default: the first that the server lists.
    api_key
        Default: OPENAI_API_KEY.
    prompt_tokens
        Words in each random prompt, which are about one token each.
    as_json
        Print one JSON object in place of the table.
    """
    import numpy as np

    from ..tools.endpoint import Endpoint

    counts = {"requests": requests, "concurrency": concurrency, "output_tokens": output_tokens}
    for name, value in (counts | {"prompt_tokens": prompt_tokens}).items():
        checks.integer(name, value, 1)
    endpoint = Endpoint(url, model, api_key)
    prompts, began = [random_text(prompt_tokens) for _ in range(requests)], time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        timings = list(pool.map(lambda prompt: endpoint.complete(prompt, output_tokens), prompts))
    seconds = time.perf_counter() - began

    generated = sum(x.usage.get("completion_tokens", len(x.chunks)) for x in timings)
    prompted = sum(x.usage.get("prompt_tokens", prompt_tokens) for x in timings)
    report = {
        "requests/s": requests / seconds,
        "output tokens/s": generated / seconds,
        "total tokens/s": (generated + prompted) / seconds,
    }
    latencies = {
        "first token": [x.chunks[0] - x.sent for x in timings],
        "between tokens": [b - a for x in timings for a, b in itertools.pairwise(x.chunks)],
    }
    for (name, values), percent in itertools.product(latencies.items(), (50, 99)):
        if values:
            report[f"{name} p{percent} ms"] = 1000 * float(np.percentile(values, percent))
    if as_json:
        print(json.dumps({name: round(value, 2) for name, value in report.items()}))
    else:
        print("\n".join(f"{name:<24}{value:10.1f}" for name, value in report.items()))
