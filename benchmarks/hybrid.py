"""The Qwen3.5 shape of families.py: its recurrence's share of a step, and a tenth chat turn."""

import argparse
import statistics

from common import quantization, seconds_of
from families import COMMON, SHAPES, checkpoint
from kernel_clock import KernelClock

from samebits import LLM, SamplingParams
from samebits.backends.cpu.kernels import recurrent
from samebits.tools.bench import random_prompt

SHAPE = "qwen3.5-0.8b"
QUESTION, ANSWER = 60, 100  # tokens in each turn
KERNELS = (recurrent.convolve, recurrent.prepare_scan, recurrent.scan)


def shares(model, precision, rounds):
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 512}
    cases = {"prefill": (1, 512)} | {f"decode {size}": (size, 1) for size in (1, 4, 16)}
    params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
    with KernelClock() as clock, LLM(model, quantization=quantization(precision), **options) as llm:
        for name, (size, length) in cases.items():
            found = []
            for _ in range(rounds):
                for i in range(size):
                    llm.engine.add_request(str(i), random_prompt(llm, length), params)
                for _ in range(4 if length == 1 else 0):
                    llm.engine.step()
                clock.seconds.clear()
                step = seconds_of(llm.engine.step)
                found.append(sum(clock.seconds[kernel] for kernel in KERNELS) / step)
                llm.engine.abort_request(map(str, range(size)))
            print(f"{precision}, {name}: {statistics.median(found):.0%} of a step is recurrence")


def tenth_turn(model, precision, rounds):
    def ask(tokens, count):
        params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        return llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)[0]

    def with_question(history):
        return history + random_prompt(llm, QUESTION)["prompt_token_ids"]

    with LLM(model, quantization=quantization(precision)) as llm:
        history = []
        for _ in range(9):
            history = with_question(history)
            history += ask(history, ANSWER).outputs[0].token_ids
        cached = ask(with_question(history), 1).num_cached_tokens
        warm = statistics.median(seconds_of(ask, with_question(history), 1) for _ in range(rounds))
        llm.reset_prefix_cache()
        cold = seconds_of(ask, with_question(history), 1)
    print(
        f"{precision}, tenth turn: {cached} of {len(history) + QUESTION} tokens cached, first token "
        f"after {warm:.2f} s; with an empty cache, {cold:.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["16-bit", "int4"])
    parser.add_argument("--rounds", type=int, default=3)
    given, model = parser.parse_args(), checkpoint(SHAPE, COMMON | SHAPES[SHAPE])
    for precision in given.precisions:
        shares(model, precision, given.rounds)
        tenth_turn(model, precision, given.rounds)


if __name__ == "__main__":
    main()
