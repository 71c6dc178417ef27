"""What the main table does not show, on the 135M model. Name the parts to run, or none for all."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from functools import partial
from unittest.mock import patch

from common import (
    HERE,
    LARGE,
    SAMEBITS,
    SMALL,
    alternate,
    gguf,
    json_of,
    memory_of,
    output_of,
    quantization,
    ratio,
    seconds_of,
    weight_bytes,
)

from samebits import LLM, SamplingParams, StructuredOutputsParams
from samebits.backends.cpu.runtime.threads import Threads
from samebits.config import EngineConfig
from samebits.execution.sampler import Sampler
from samebits.scheduling.cache.tables import BlockTables
from samebits.scheduling.costs import RelativeCosts, StepCosts
from samebits.scheduling.pacing import Pacer
from samebits.scheduling.scheduler import Scheduler
from samebits.scheduling.sequence import Sequence
from samebits.tools.bench import decode_rate, prefill_rate, random_prompt

PRECISIONS = ("16-bit", "int8", "int4")
NO_DRAFTS = {"method": "none"}


def long_context(peers):
    flags = ["--prompt-tokens", 4096, "--context", 4096, "--batch", 1, "--repeats", 1, "--json"]
    flags += ["--speculative-config", json.dumps(NO_DRAFTS)]
    file, threads = gguf(peers, SMALL, "16-bit"), len(os.sched_getaffinity(0))
    ways = {
        "samebits": partial(json_of, *SAMEBITS, "bench", SMALL, *flags),
        "llama.cpp": partial(
            json_of, peers, HERE / "peers/measure.py", "llama.cpp", file, 4096, threads, 1, 4096, 1
        ),
    }
    runs = alternate(ways, 3)
    for case in ("prefill", "decode 1"):
        ours, theirs = ([x[case] for x in runs[name]] for name in ways)
        print(
            f"{case} at 4,096 tokens: {statistics.median(ours):.0f} tokens/s, {ratio(ours, theirs):.2f}x llama.cpp"
        )


def chunks(_):
    llms = {size: LLM(SMALL, max_num_batched_tokens=size) for size in (32, 512)}
    runs = alternate({size: partial(prefill_rate, x, 512) for size, x in llms.items()}, 9)
    print(f"prefill in chunks of 32: {ratio(runs[32], runs[512]):.2f} of unchunked")


def cliffs(_):
    for precision in PRECISIONS:
        with LLM(SMALL, quantization=quantization(precision), speculative_config=NO_DRAFTS) as llm:
            runs = alternate({n: partial(decode_rate, llm, n, 2, 3) for n in range(1, 33)}, 9)
        worst = min(range(2, 33), key=lambda n: ratio(runs[n], runs[n - 1]))
        print(precision, *(f"{statistics.median(x):.0f}" for x in runs.values()))
        print(
            f"worst step: batch {worst} makes {ratio(runs[worst], runs[worst - 1]):.2f} of batch {worst - 1}"
        )


def host_time(_):
    """The time of a decode step in which the kernels wait for the host, as a server steps."""
    llm, kernels, run = LLM(SMALL, max_num_seqs=256), [], Threads.run
    engine, params = llm.engine, SamplingParams(max_tokens=40, top_p=0.9, seed=0, ignore_eos=True)
    with patch.object(Threads, "run", lambda *given: kernels.append(seconds_of(run, *given))):
        for size in (1, 16, 256):
            steps = []
            for i in range(size):
                engine.add_request(str(i), f"{i}. Once upon a time", params)
            while engine.parts.scheduler.has_work():
                kernels.clear()
                seconds = seconds_of(engine.advance, engine.requests.collect)
                if engine.last_step.grants == dict.fromkeys(map(str, range(size)), 1):
                    steps.append((seconds - sum(kernels), 1 - sum(kernels) / seconds))
            engine.requests.collect()
            host, share = map(statistics.median, zip(*steps, strict=True))
            print(f"host time with {size} sequences: {1000 * host:.2f} ms, {share:.1%} of a step")


def packing(_):
    """Decode in the default form, and always packed, against plain weights, on the 1.7B model."""
    llms = {x: LLM(LARGE, pack_weights=x) for x in (None, True, False)}
    for streams in (1, 2, 4, 8, 16):
        decode_rate(llms[None], streams, 1, 100)  # lets the form settle
        runs = alternate({x: partial(decode_rate, llms[x], streams, 1, 3) for x in llms}, 11)
        default, packed = (ratio(runs[x], runs[False]) for x in (None, True))
        print(f"{streams} streams, ÷ plain: default {default:.2f}, packed {packed:.2f}")


def constraints(_):
    llm, form = LLM(SMALL), StructuredOutputsParams(regex="([a-z]+ ){500}")
    for size in (1, 16):

        def seconds(size=size, **fields):
            params = SamplingParams(max_tokens=40, ignore_eos=True, **fields)
            return seconds_of(partial(llm.generate, use_tqdm=False), ["a"] * size, params)

        runs = alternate({"free": seconds, "bound": partial(seconds, structured_outputs=form)}, 7)
        print(
            f"with a grammar at batch {size}: {ratio(runs['free'], runs['bound']):.2f} of the speed"
        )
    params, tokens = SamplingParams(repetition_penalty=1.1), array("i", range(32_000))
    sampler = Sampler(params, llm.engine.intake.check_params(params).rules, 0, 0)
    seq = Sequence(request_id="a", tokens=tokens, depths=tokens, max_len=0)
    draw = statistics.median(seconds_of(sampler.draw, seq, []) for _ in range(50))
    print(f"a repetition penalty at 32,000 tokens: {1000 * draw:.2f} ms a token")


def scheduler(_):
    for waiting, blocks in ((100, 10**4), (10**4, 10**4), (10**5, 10**6)):
        scheduler = Scheduler(EngineConfig(max_num_seqs=256), BlockTables({None: blocks}, 16, 2048))
        pacer = Pacer(scheduler, StepCosts(RelativeCosts(0, 0)))
        for i in range(256 + waiting):
            scheduler.add(
                Sequence(
                    request_id=str(i),
                    tokens=array("i", [i] * 20),
                    depths=array("i", [1] * 20),
                    max_len=999,
                    cacheable=999,
                )
            )

        def step(scheduler=scheduler, pacer=pacer):
            for span in scheduler.schedule(pacer.limits({})).spans:
                scheduler.commit(span, [(1, 1)] * span.samples)

        while len(scheduler.running) < 256:
            step()
        mean = statistics.mean(seconds_of(step) for _ in range(160))
        print(f"256 running, {waiting} waiting, {blocks} blocks: {1000 * mean:.2f} ms a step")


def lost_core(_):
    llms = {threads: LLM(SMALL, threads=threads) for threads in (1, 2)}

    def rate(threads):
        began, params = time.perf_counter(), SamplingParams(max_tokens=100, ignore_eos=True)
        llms[threads].generate("a", params, use_tqdm=False)
        return 100 / (time.perf_counter() - began)

    def beside_a_hog():
        hog = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            return rate(2)
        finally:
            hog.kill()
            hog.wait()

    runs = alternate({"shared": beside_a_hog, "one": partial(rate, 1)}, 7)
    print(f"two threads beside a busy process: {ratio(*runs.values()):.2f} of one thread alone")


def start_up(_):
    command = [*SAMEBITS, "generate", SMALL, "Hello", "--max-tokens", 1]
    with tempfile.TemporaryDirectory() as folder:
        fresh = ["env", f"SAMEBITS_CACHE_DIR={folder}"]
        cold, *warm = (seconds_of(output_of, *fresh, *command) for _ in range(6))
    helping = statistics.median(seconds_of(output_of, *SAMEBITS, "--help") for _ in range(5))
    print(
        f"first token: {cold:.1f} s compiling, {statistics.median(warm):.1f} s warm; --help {helping:.2f} s"
    )


def resident(model, precision):
    llm = LLM(model, quantization=quantization(precision))
    llm.generate(random_prompt(llm, 240), SamplingParams(ignore_eos=True), use_tqdm=False)
    runner, peak = llm.engine.parts.executor.runner, memory_of(field="VmHWM")
    packed = weight_bytes(model, precision)
    cache = 16 * runner.trace.block_bytes(runner.backend).total()
    sizes = {"weights": packed, "peak": peak, "bound": 1.15 * packed + cache + 300e6}
    print(model, precision, *(f"{name} {x / 1e6:.0f} MB" for name, x in sizes.items()))


def memory(_):
    for case in ((model, precision) for model in (SMALL, LARGE) for precision in PRECISIONS):
        code = f"import sys; sys.path.append({str(HERE)!r}); import details; details.resident{case}"
        print(output_of(sys.executable, "-c", code), end="")


def growth(_):
    """Ten times the output, and ten times the queue."""
    llm = LLM(SMALL, enable_prefix_caching=False)

    def each(requests, tokens):
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=1, stop="never said")
        return (
            seconds_of(partial(llm.generate, use_tqdm=False), ["a"] * requests, params)
            / requests
            / tokens
        )

    each(128, 1)
    print(f"a token of 1,000 costs {each(1, 1000) / each(1, 100):.2f} of a token of 100")
    print(f"a request of 2,560 costs {each(2560, 1) / each(256, 1):.2f} of a request of 256")
    print(
        f"a prompt token of 2,560 costs {prefill_rate(llm, 256) / prefill_rate(llm, 2560):.2f} of one of 256"
    )


if __name__ == "__main__":
    parts = [long_context, chunks, cliffs, host_time, packing, constraints, scheduler]
    parts += [lost_core, start_up, memory, growth]
    parts = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__, epilog=" ".join(parts))
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--peers", default=sys.executable, help="the Python that has llama.cpp")
    given = parser.parse_args()
    for name in given.parts:
        parts[name](given.peers)
