"""The Qwen3.5 shape of families.py: its recurrence's share of a step, and a tenth chat turn."""

import argparse
import statistics
from functools import partial
from unittest.mock import patch

from common import alternate, quantization, ratio, seconds_of
from families import COMMON, SHAPES, checkpoint

from samebits import LLM, SamplingParams
from samebits.backends.cpu.kernels import recurrent
from samebits.backends.cpu.runtime.program import Program
from samebits.tools.bench import decode_rate, prefill_rate, random_prompt

SHAPE = "qwen3.5-0.8b"
QUESTION, ANSWER = 60, 100  # tokens in each turn
KERNELS = (recurrent.convolve, recurrent.prepare_scan, recurrent.scan)


def without_recurrence(measure):
    """Those kernels are left out of whatever is recorded meanwhile."""
    call = Program.call

    def others_only(program, kernel, *arguments, **options):
        if kernel not in KERNELS:
            call(program, kernel, *arguments, **options)

    with patch.object(Program, "call", others_only):
        return measure()


def shares(model, precision, rounds):
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 512}
    options |= {"quantization": quantization(precision), "kv_cache_memory_bytes": 3 << 30}
    cases = {"prefill": partial(prefill_rate, length=512)}
    cases |= {f"decode {x}": partial(decode_rate, size=x, context=16, steps=10) for x in (1, 4, 16)}
    with LLM(model, **options) as whole, LLM(model, **options) as rest:
        for name, rate in cases.items():
            contestants = {
                "whole": partial(rate, whole),
                "rest": partial(without_recurrence, partial(rate, rest)),
            }
            runs = alternate(contestants, rounds)
            print(f"{precision}, {name}: {1 - ratio(runs['whole'], runs['rest']):.0%} recurrence")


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
