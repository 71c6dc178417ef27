"""The disk tier: the first token of a long prompt after a restart, and what writing costs decode."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from samebits import LLM, SamplingParams


def timed(llm, prompts, count):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5)
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - began, outputs[0].outputs[0].logprobs


def tokens(count, seed):
    return np.random.default_rng(seed).integers(100, 40_000, count).tolist()


def leave_the_page_cache(folder):
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(model, folder, prompt):
    with LLM(model, kv_cache_dir=folder) as llm:
        timed(llm, [[5] * 9], 2)  # it loads the kernels
        return timed(llm, [prompt], 1)


def restart(model, folder):
    for seed in range(3):
        prompt = tokens(3000, seed)
        (cold, expected), (warm, found) = (first_token(model, folder, prompt) for _ in range(2))
        leave_the_page_cache(folder)
        read, again = first_token(model, folder, prompt)
        assert found == again == expected
        print(
            f"Cold {cold:.2f} s; restarted {warm:.3f} s ({cold / warm:.0f}x); from the device {read:.3f} s ({cold / read:.0f}x)"
        )


def decode(model, folder):
    """Time decode on one engine, with the tier on and off in turn.

    Two engines differ by more than the tier costs.
    """
    with LLM(model, kv_cache_dir=folder, speculative_config={"method": "none"}) as llm:
        disk = llm.engine.parts.offload.disk
        for streams, rounds in ((1, 21), (16, 11)):
            ratios = []
            for seed in range(rounds):
                seconds = {}
                for is_on in (seed % 2 == 0, seed % 2 == 1):
                    llm.engine.parts.offload.disk = disk if is_on else None
                    prompts = [tokens(2, (seed, streams, x, is_on)) for x in range(streams)]
                    seconds[is_on], _ = timed(llm, prompts, 48)
                    disk.writer.flush()
                ratios.append(seconds[True] / seconds[False])
            low, middle, high = statistics.quantiles(ratios)
            print(
                f"Decode of {streams} takes {middle:.3f} of the time without (quartiles {low:.3f} and {high:.3f})"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as temporary:
        for part in (restart, decode):
            part(parser.parse_args().model, temporary)
