"""Measures an engine's speed, or any OpenAI-style server's."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..llm import LLM
from ..params import SamplingParams
from .endpoint import Endpoint

# Common words, so that nearly every tokenizer makes one token of each.
WORDS = "the of and to in that it was for on are as with they at be this from have or by one had"


def random_text(words: int) -> str:
    return " ".join(random.choices(WORDS.split(), k=words))


def random_prompt(llm: LLM, length: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.choices(range(llm.engine.info.vocab), k=length)}


def prefill_rate(llm: LLM, length: int) -> float:
    prompt, began = random_prompt(llm, length), time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
    return length / (time.perf_counter() - began)


def decode_rate(llm: LLM, size: int, context: int, steps: int) -> float:
    engine, lengths = llm.engine, dict.fromkeys(map(str, range(size)), 0)
    speculates = engine.config.speculation is not None
    # A greedy answer to a random prompt goes in circles, which would flatter any drafter.
    params = SamplingParams(max_tokens=None, temperature=1 if speculates else 0, ignore_eos=True)
    for request_id in lengths:
        engine.add_request(request_id, random_prompt(llm, context), params)
    seconds: list[float] = []
    tokens = 0
    depth = engine.config.pipeline_parallel_size  # so many steps give each sequence one token
    while len(seconds) < steps * depth:
        before, all_decoding = sum(lengths.values()), all(lengths.values())
        began = time.perf_counter()
        outputs = engine.step()
        elapsed = time.perf_counter() - began
        if any(output.finished for output in outputs):
            raise ValueError(
                f"these limits do not let {size} sequences decode {steps} steps together"
            )
        lengths |= {output.request_id: len(output.outputs[0].token_ids) for output in outputs}
        if all_decoding:
            seconds.append(elapsed)
            tokens += sum(lengths.values()) - before
    engine.abort_request(lengths)
    if tokens > size * steps:  # the steps that gained drafts also took longer
        return tokens / sum(seconds)
    return size / float(np.median(np.reshape(seconds, (steps, depth)).sum(1)))


def measure_server(
    endpoint: Endpoint, *, requests: int, concurrency: int, prompt_tokens: int, output_tokens: int
) -> dict[str, float]:
    """Throughput and latency, under a load of streamed completions."""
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
    return report
