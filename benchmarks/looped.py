"""Memory and speed of the released looped shapes, on random weights."""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

from common import alternate, memory_of, ratio, weight_bytes
from speculation import race, report

from samebits import LLM, SamplingParams
from samebits.tools.bench import decode_rate, prefill_rate, random_prompt

KEYS = """
    model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads
"""
SHAPES = {
    "Ouro-1.4B": (("ouro", 49152, 2048, 5632, 24, 16, 16), {"total_ut_steps": 4}),
    "Nanbeige4.2-3B": (("nanbeige", 166144, 3072, 10752, 22, 48, 8), {"num_loops": 2}),
}


def decode_for(llm, depths, seconds=8):
    """Tokens a second of four streams, and the mean depth of those tokens."""
    engine, counts = llm.engine, {}
    for i, depth in enumerate(depths):
        params = SamplingParams(max_tokens=None, ignore_eos=True, max_loops=depth)
        engine.add_request(str(i), random_prompt(llm, 4), params)
    while len(counts) < len(depths):
        counts |= {x.request_id: 0 for x in engine.step()}
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for output in engine.step():
            counts[output.request_id] += 1
    engine.abort_request(counts)
    total = sum(counts.values())
    return total / elapsed, sum(depths[int(i)] * n for i, n in counts.items()) / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    sizes, own = SHAPES[parser.parse_args().shape]
    config = dict(zip(KEYS.split(), sizes, strict=True)) | own
    with tempfile.TemporaryDirectory() as folder:
        config |= {"head_dim": 128, "max_position_embeddings": 1024}
        Path(folder, "config.json").write_text(json.dumps(config))
        weights, llm = (
            weight_bytes(folder),
            LLM(folder, load_format="dummy"),
        )
        prefill_rate(llm, 4)
        print(
            f"weights {weights / 1e9:.2f} GB; peak memory {memory_of(field='VmHWM') / weights:.2f} of them"
        )
        print(f"prefill 128: {prefill_rate(llm, 128):.1f} tokens/s")
        for size in (1, 4):
            print(f"decode {size}: {decode_rate(llm, size, 4, 8):.1f} tokens/s")
        if "total_ut_steps" in own:
            ways = {"mixed": [1, 2, 3, 4], "full": [4] * 4}
            runs = alternate({name: partial(decode_for, llm, x) for name, x in ways.items()}, 3)
            gain, depth = ratio(*([x[0] for x in runs[name]] for name in ways)), runs["mixed"][0][1]
            print(f"mixed depths: {gain:.2f}x full depth, at a mean depth of {depth:.2f}")
            drafts = {"method": "self", "num_speculative_tokens": 3, "draft_loops": 2}
            engines = {
                "none": llm,
                "self": LLM(folder, load_format="dummy", speculative_config=drafts),
            }
            report("self", [race(engines, [(random_prompt(llm, 8), {"temperature": 1})], 48)])


if __name__ == "__main__":
    main()
