"""How far each precision is from float32 on a fixed text, beside llama.cpp's."""

import argparse
import tempfile
from array import array
from pathlib import Path

import numpy as np
from common import GGUF_TYPES, HERE, SMALL, gguf, output_of, quantization

from samebits import LLM
from samebits.execution.flight import Flight

LENGTH = 256


def logits_of(model, rows, **options):
    with LLM(model, block_size=LENGTH, **options) as llm:
        runner, parts = llm.engine._executor.runner, []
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
    given = parser.parse_args()
    text = "\n".join(path.read_text() for path in sorted((HERE / "prompts").glob("*.txt")))
    with LLM(given.model) as llm:
        tokens = np.array(llm.engine.intake.tokenizer.encode(text))
    rows = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)
    exact = log_softmax(logits_of(given.model, rows, kv_cache_dtype="float32"))
    following = np.arange(rows.size - 1), rows.flat[1:]

    def report(name, logits):
        error = exact - log_softmax(logits)
        kl, own = (np.exp(exact) * error).sum(axis=1).mean(), abs(error[following])
        print(f"{name:<18}KL {kl:.2e}   logprob error: mean {own.mean():.1e}, most {own.max():.1e}")

    print(f"{rows.size} tokens")
    with tempfile.TemporaryDirectory() as folder:
        np.save(source := Path(folder, "tokens.npy"), rows)
        for precision, kind in GGUF_TYPES.items():
            ours = logits_of(given.model, rows, quantization=quantization(precision))
            report(f"samebits {precision}", ours)
            file, target = gguf(given.peers, given.model, precision), Path(folder, "logits.npy")
            output_of(given.peers, HERE / "peers/logits.py", file, source, target)
            report(f"llama.cpp {kind.upper()}", np.load(target))


if __name__ == "__main__":
    main()
