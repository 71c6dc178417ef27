"""How far each precision is from float32 on a fixed text, beside llama.cpp's."""

import argparse
import tempfile
from array import array
from pathlib import Path
from unittest import mock

import numpy as np
from common import GGUF_TYPES, HERE, SMALL, gguf, output_of, quantization

from samebits import LLM
from samebits.checkpoints.gguf.block_types import COMPACT
from samebits.execution.flight import Flight

LENGTH = 256


def logits_of(model, rows, **options):
    with LLM(model, block_size=LENGTH, **options) as llm:
        runner, parts = llm.engine.parts.executor.runner, []
        for row in rows.tolist():
            table, depths = array("i", [0]), [runner.loops] * LENGTH
            flight = Flight(
                tokens=row, start=0, tables={None: table}, depths=depths, first_wanted=0
            )
            _, hidden = runner.run([flight])
            parts.append(runner.backend.download(runner.logits(hidden), runner.vocab))
    return np.concatenate(parts)


def log_softmax(logits):
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True, dtype=float))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of the environment that has llama.cpp")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--files", nargs="+", default=[], help="GGUF files of that model")
    parser.add_argument("--rows", type=int, help=f"how many runs of {LENGTH} tokens; default: all")
    given = parser.parse_args()
    text = "\n".join(path.read_text() for path in sorted((HERE / "prompts").glob("*.txt")))
    with LLM(given.model) as llm:
        tokens = np.array(llm.engine.intake.tokenizer.encode(text))
    rows = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)[: given.rows]
    exact = log_softmax(logits_of(given.model, rows, kv_cache_dtype="float32"))
    following = np.arange(rows.size - 1), rows.flat[1:]

    def report(name, logits, exact=exact):
        error = exact - log_softmax(logits)
        kl, own = (np.exp(exact) * error).sum(axis=1).mean(), abs(error[following])
        print(f"{name:<44}KL {kl:.2e}   logprob error: mean {own.mean():.1e}, most {own.max():.1e}")

    print(f"{rows.size} tokens")
    report("samebits with an int8 cache", logits_of(given.model, rows, kv_cache_dtype="int8"))
    with tempfile.TemporaryDirectory() as folder:
        np.save(source := Path(folder, "tokens.npy"), rows)

        def of_the_peer(file):
            output_of(given.peers, HERE / "peers/logits.py", file, source, Path(folder, "out.npy"))
            return np.load(Path(folder, "out.npy"))

        for precision, kind in {} if given.files else GGUF_TYPES.items():
            ours = logits_of(given.model, rows, quantization=quantization(precision))
            report(f"samebits {precision}", ours)
            report(
                f"llama.cpp {kind.upper()}", of_the_peer(gguf(given.peers, given.model, precision))
            )
        for file in map(Path, given.files):
            with mock.patch.dict(COMPACT, clear=True):  # then the gguf package widens every type
                widened = log_softmax(logits_of(file, rows, kv_cache_dtype="float32"))
            report(f"samebits {file.name}", ours := logits_of(file, rows))
            report("  samebits from the widened weights", ours, widened)
            report("  llama.cpp from the widened weights", of_the_peer(file), widened)


if __name__ == "__main__":
    main()
