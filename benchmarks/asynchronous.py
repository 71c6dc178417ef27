"""`AsyncLLM`'s throughput beside `LLM`'s, and what an update in mid-answer costs."""

import argparse
import asyncio
import statistics
import time
from functools import partial
from itertools import pairwise

from common import SMALL, alternate, ratio, seconds_of

from samebits import LLM, AsyncLLM, RequestOutputKind, SamplingParams
from samebits.tools.bench import random_prompt
from samebits.weights.updates import tensors_in

STREAMS = 16


def throughput(llm, engine, rounds):
    def run(kind):
        params = SamplingParams(max_tokens=48, ignore_eos=True, logprobs=0)
        prompts = [random_prompt(llm, 16) for _ in range(STREAMS)]
        if kind is None:
            return llm.generate(prompts, params, use_tqdm=False)
        params.output_kind = kind

        async def read(index):
            return [x async for x in engine.generate(prompts[index], params, str(index))]

        async def read_all():
            await asyncio.gather(*map(read, range(STREAMS)))

        return asyncio.run(read_all())

    kinds = (None, RequestOutputKind.FINAL_ONLY, RequestOutputKind.DELTA)
    runs = alternate({kind: partial(seconds_of, run, kind) for kind in kinds}, rounds)
    for kind in kinds[1:]:
        print(f"{kind.name}: {ratio(runs[None], runs[kind]):.3f} of LLM's throughput", flush=True)


def update(llm, engine, rounds):
    folder = llm.engine.parts.weights.loader.checkpoint.origin.folder
    tensors = dict(tensors_in(folder))

    async def land():
        """The seconds of the call, and of the longest pause in a running answer."""
        times = []

        async def read():
            async for _ in engine.generate(
                "Hi", SamplingParams(max_tokens=None, ignore_eos=True), "a"
            ):
                times.append(time.perf_counter())

        reading = asyncio.create_task(read())
        while not times:
            await asyncio.sleep(0.001)
        began = time.perf_counter()
        await engine.update_weights(tensors, running="continue")
        seconds = time.perf_counter() - began
        await asyncio.sleep(0.2)
        reading.cancel()
        return seconds, max(b - a for a, b in pairwise(times))

    contestants = {
        "update": lambda: asyncio.run(land()),
        "LLM": partial(seconds_of, lambda: LLM(folder).close()),
        "AsyncLLM": partial(seconds_of, lambda: AsyncLLM(folder).shutdown()),
    }
    runs = alternate(contestants, rounds)
    for name, times in zip(
        ("The call", "The pause"), zip(*runs.pop("update"), strict=True), strict=True
    ):
        shares = (
            f"{ratio(times, loads):.2f} of {x}'s load ({statistics.median(loads):.2f} s)"
            for x, loads in runs.items()
        )
        print(f"{name} takes {statistics.median(times):.2f} s:", ", ".join(shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    given = parser.parse_args()
    with LLM(SMALL) as llm, AsyncLLM(SMALL) as engine:
        throughput(llm, engine, given.rounds)
        update(llm, engine, given.rounds // 3)
