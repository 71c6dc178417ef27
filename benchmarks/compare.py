"""samebits beside llama.cpp, ik_llama.cpp, OpenVINO and vLLM. Rewrites the docs' table and chart."""

import argparse
import json
import re
import statistics
from functools import partial
from pathlib import Path

import limits
from common import (
    GGUF_TYPES,
    HERE,
    LARGE,
    SAMEBITS,
    SMALL,
    alternate,
    gguf,
    json_of,
    quantization,
    ratio,
    vllm_dtype,
    vllm_python,
    weight_bytes,
)
from matplotlib.figure import Figure

from samebits.util import host

CASES = {"prefill": 512, "decode 1": 1, "decode 4": 4, "decode 16": 16}
CONTEXTS = {SMALL: 128, LARGE: 16}
DEFAULTS = "samebits, no options"
DOCS = HERE.parent / "docs"
COLOURS = {"samebits": "#2166ac", "llama.cpp": "#e08214", "ik_llama.cpp": "#b35806"}
COLOURS |= {"OpenVINO": "#999999", "vLLM": "#5aae61"}
BAR = 0.17


def contestants(given, model):
    """Each is named by its engine and its precision."""
    context, repeats, found = CONTEXTS.get(model, 16), 3 if model == SMALL else 1, {}
    sizes = ["--context", context, "--threads", given.threads, "--repeats", repeats, "--json"]
    found[DEFAULTS] = partial(json_of, *SAMEBITS, "bench", model, *sizes)
    measure = [given.peers, HERE / "peers/measure.py"]
    for precision in GGUF_TYPES:
        own = [*sizes, "--no-enable-prefix-caching"]
        own += ["--max-num-batched-tokens", 512]  # as the peers have it
        own += ["--quantization", precision] if quantization(precision) else []
        found[f"samebits {precision}"] = partial(json_of, *SAMEBITS, "bench", model, *own)
        file = gguf(given.peers, model, precision)
        peers = {
            "llama.cpp": [*measure, "llama.cpp", file],
            "ik_llama.cpp": [*measure, given.ik, file],
        }
        if not quantization(precision):
            peers["OpenVINO"] = [*measure, "openvino", file]
            peers["vLLM"] = [*vllm_python(given.vllm, given.threads), measure[1], "vllm", model]
        for peer, command in peers.items():
            found[f"{peer} {precision}"] = partial(
                json_of, *command, context, given.threads, repeats
            )
    return found


def table(model, runs):
    lines = [f"| {model.split('/')[-1]} | Prefill 512 | Decode 1 | Decode 4 | Decode 16 |"]
    lines += ["|---|---:|---:|---:|---:|"]

    def row(title, cell):
        lines.append(f"| {title} | " + " | ".join(map(cell, CASES)) + " |")

    def figure(name, case):
        middle = statistics.median(x[case] for x in runs[name])
        return f"{middle:.{int(middle < 100)}f}"

    def versus(ours, peers, case):
        rates = {name: [x[case] for x in runs[name]] for name in (ours, *peers)}
        return f"**{min(ratio(rates[ours], rates[peer]) for peer in peers):.2f}×**"

    row(DEFAULTS, partial(figure, DEFAULTS))
    for precision, kind in GGUF_TYPES.items():
        ours, *peers = [name for name in runs if name.endswith(precision)]
        row(ours, partial(figure, ours))
        for name in peers:
            stored = vllm_dtype() if name.startswith("vLLM") else kind.upper()
            row(name.replace(precision, stored), partial(figure, name))
        row("**samebits ÷ the best peer**", partial(versus, ours, peers))
    return "\n".join(lines)


def memory_shares(model, runs, bandwidth):
    """How near each precision's single decode comes to the memory limit."""
    rates = {
        x: statistics.median(run["decode 1"] for run in runs[f"samebits {x}"]) for x in GGUF_TYPES
    }
    shares = (
        f"{rate * weight_bytes(model, x) / bandwidth:.0%} in {x}" for x, rate in rates.items()
    )
    return f"A single decode reads its weights at this share of the limit: {', '.join(shares)}."


def chart(results, path):
    figure = Figure(figsize=(11, 0.5 + 2.3 * len(results)), dpi=100, layout="constrained")
    grid, legend = figure.subplots(len(results), len(CASES), squeeze=False), {}
    for row, (model, runs) in zip(grid, results.items(), strict=True):
        row[0].set_ylabel(f"{model.split('/')[-1]}\ntokens a second")
        for axes, case in zip(row, CASES, strict=True):
            for name, rounds in runs.items():
                if name == DEFAULTS:
                    continue
                (engine, precision), rates = name.split(), [x[case] for x in rounds]
                place = list(GGUF_TYPES).index(precision) + BAR * list(COLOURS).index(engine)
                legend[engine] = axes.bar(
                    place, statistics.median(rates), BAR, color=COLOURS[engine]
                )
                axes.vlines(place, min(rates), max(rates), "black", lw=1)
            axes.set_xticks([2 * BAR, 1 + BAR, 2 + BAR], GGUF_TYPES)
            axes.set_title(case)
            axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of the environment of llama.cpp and OpenVINO")
    parser.add_argument("--ik", required=True, help="ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--vllm", required=True, help="the Python of vLLM's environment")
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGE])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    given = parser.parse_args()

    results, machines = {}, [limits.measure(given.threads)]
    for model in given.models:
        results[model] = alternate(contestants(given, model), given.rounds)
        machines.append(limits.measure(given.threads))
        print(json.dumps(results[model]), flush=True)
    machine = [max(x) for x in zip(*machines, strict=True)]
    parts = [
        f"Measured limits on {given.threads} threads: {2 * machine[0] / 1e9:.0f} GFLOP/s in float32, "
        f"and {machine[1] / 1e9:.0f} GB/s from memory. Rounds: {given.rounds}.",
    ]
    for model, runs in results.items():
        parts += [table(model, runs), memory_shares(model, runs, machine[1])]
    print(text := "\n\n".join(parts))
    page = Path(DOCS, "performance.md")
    marked = re.compile(r"(?<=<!-- compare.py -->\n).*(?=<!-- end -->)", re.S)
    page.write_text(marked.sub(lambda _: text + "\n", page.read_text()))
    chart(results, DOCS / "speed.png")


if __name__ == "__main__":
    main()
