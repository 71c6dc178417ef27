"""samebits beside llama.cpp and OpenVINO GenAI. Rewrites the table and chart of the docs."""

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
)
from matplotlib.figure import Figure

from samebits.util import host

CASES = {"prefill": 512, "decode 1": 1, "decode 4": 4, "decode 16": 16}
CONTEXTS = {SMALL: 128, LARGE: 16}
DEFAULTS = "samebits, no options"
DOCS = HERE.parent / "docs"
COLOURS = {"samebits": "#2166ac", "llama.cpp": "#e08214", "OpenVINO": "#999999"}


def contestants(peers, model, threads):
    context, repeats, found = CONTEXTS.get(model, 16), 3 if model == SMALL else 1, {}
    sizes = ["--context", context, "--threads", threads, "--repeats", repeats, "--json"]
    found[DEFAULTS] = partial(json_of, *SAMEBITS, "bench", model, *sizes)
    for precision in GGUF_TYPES:
        own = [*sizes, "--no-enable-prefix-caching"]
        own += ["--max-num-batched-tokens", 512]  # as the peers have it
        own += ["--quantization", precision] if quantization(precision) else []
        found[f"samebits {precision}"] = partial(json_of, *SAMEBITS, "bench", model, *own)
        for peer in ("llama.cpp", "OpenVINO")[: 1 if quantization(precision) else 2]:
            given = (peer.lower(), gguf(peers, model, precision), context, threads, repeats)
            found[f"{peer} {precision}"] = partial(
                json_of, peers, HERE / "peers/measure.py", *given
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

    def versus(ours, theirs, case):
        return f"**{ratio(*([x[case] for x in runs[name]] for name in (ours, theirs))):.2f}×**"

    row(DEFAULTS, partial(figure, DEFAULTS))
    for precision, kind in GGUF_TYPES.items():
        names = [name for name in runs if name.endswith(precision)]
        for name in names:
            title = name if name == names[0] else name.replace(precision, kind.upper())
            row(title, partial(figure, name))
        for name in names[1:]:
            row(f"**samebits ÷ {name.split()[0]}**", partial(versus, names[0], name))
    return "\n".join(lines)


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
                place = list(GGUF_TYPES).index(precision) + 0.27 * list(COLOURS).index(engine)
                legend[engine] = axes.bar(
                    place, statistics.median(rates), 0.27, color=COLOURS[engine]
                )
                axes.vlines(place, min(rates), max(rates), "black", lw=1)
            axes.set_xticks([0.27, 1.13, 2.13], GGUF_TYPES)
            axes.set_title(case)
            axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of the environment that has the peers")
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGE])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    given = parser.parse_args()

    results, machines = {}, [limits.measure(given.threads)]
    for model in given.models:
        results[model] = alternate(contestants(given.peers, model, given.threads), given.rounds)
        machines.append(limits.measure(given.threads))
        print(json.dumps(results[model]), flush=True)
    machine = [max(x) for x in zip(*machines, strict=True)]
    parts = [
        f"Measured limits on {given.threads} threads: {2 * machine[0] / 1e9:.0f} GFLOP/s in float32, "
        f"and {machine[1] / 1e9:.0f} GB/s from memory. Rounds: {given.rounds}.",
        *(table(model, runs) for model, runs in results.items()),
    ]
    print(text := "\n\n".join(parts))
    page = Path(DOCS, "performance.md")
    marked = re.compile(r"(?<=<!-- compare.py -->\n).*(?=<!-- end -->)", re.S)
    page.write_text(marked.sub(lambda _: text + "\n", page.read_text()))
    chart(results, DOCS / "speed.png")


if __name__ == "__main__":
    main()
