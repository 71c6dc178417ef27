"""Windows, experts and recurrence beside llama.cpp, on the same random weights."""

import argparse
import json
import statistics
from functools import partial

import limits
from common import CACHE, GGUF_TYPES, HERE, SAMEBITS, alternate, gguf, json_of, quantization, ratio
from safetensors.numpy import save_file

from samebits import LLM
from samebits.backends.cpu.backend import CpuBackend
from samebits.checkpoints.config.settings import Settings
from samebits.checkpoints.tensors.dummy import DummyTensors
from samebits.models import find_family
from samebits.tools.bench import decode_rate
from samebits.util import host
from samebits.weights.dry import DryWeights

CASES, CONTEXT = ("prefill", "decode 1", "decode 4", "decode 16"), 16
COMMON = {"max_position_embeddings": 32768, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
SHAPES = {
    "gemma3-1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    # Four of Qwen3-30B-A3B's 48 layers. The vocabulary is smaller too, or it would dwarf them.
    "experts": {
        "model_type": "qwen3_moe",
        "vocab_size": 40960,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "tie_word_embeddings": True,
    },
}


class Listed(DummyTensors):
    """Notes the tensors that a family asks for."""

    def __init__(self, config):
        super().__init__(config)
        self.shapes = {}

    def dtype(self, name, shape):
        self.shapes[name] = shape
        return super().dtype(name, shape)


def checkpoint(name, config):
    """Written once. Embeddings have the size of a layer's output, so that tokens differ enough to
    choose different experts.
    """
    folder = CACHE / name
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        tensors, settings = Listed(config), Settings(config)
        find_family(settings)(settings, DryWeights(tensors, CpuBackend(1), None))
        values = {
            x: tensors.read(x, shape, 0, shape[0], shape[1:]) for x, shape in tensors.shapes.items()
        }
        if "lm_head.weight" in values:
            values["model.embed_tokens.weight"] *= 64
        save_file(values, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def contestants(peers, model, precision, threads):
    own = ["--context", CONTEXT, "--threads", threads, "--repeats", 1, "--json"]
    own += ["--no-enable-prefix-caching", "--max-num-batched-tokens", 512]
    own += ["--quantization", precision] if quantization(precision) else []
    theirs = ("llama.cpp", gguf(peers, model, precision), CONTEXT, threads, 1)
    return {
        "samebits": partial(json_of, *SAMEBITS, "bench", model, *own),
        "llama.cpp": partial(json_of, peers, HERE / "peers/measure.py", *theirs),
    }


def compare(peers, name, precision, threads, rounds):
    model = checkpoint(name, COMMON | SHAPES[name])
    runs = alternate(contestants(peers, model, precision, threads), rounds)
    cells = []
    for case in CASES:
        ours, theirs = ([x[case] for x in runs[engine]] for engine in ("samebits", "llama.cpp"))
        rates = f"{statistics.median(ours):.1f}, {statistics.median(theirs):.1f}"
        cells.append(f"**{ratio(ours, theirs):.2f}×** ({rates})")
    kind = GGUF_TYPES[precision].upper()
    print(f"| {name}, {precision} against {kind} | {' | '.join(cells)} |", flush=True)


def decode_by_context(rounds):
    """Two windowed layers of the Gemma shape, and two without a window."""
    config = COMMON | SHAPES["gemma3-1b"] | {"num_hidden_layers": 2, "vocab_size": 64}
    for kind in ("sliding_attention", "full_attention"):
        with LLM(checkpoint(kind, config | {"layer_types": [kind] * 2})) as llm:
            steps = {x: partial(decode_rate, llm, 1, 512 * x, 100) for x in (1, 2, 10)}
            for windows, rates in alternate(steps, rounds).items():
                print(f"{kind} at {windows} × 512 tokens: {1000 / statistics.median(rates):.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of the environment that has the peers")
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--precisions", nargs="+", default=["16-bit", "int4"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    given = parser.parse_args()
    arithmetic, reading = limits.measure(given.threads)
    print(
        f"{2 * arithmetic / 1e9:.0f} GFLOP/s in float32, and {reading / 1e9:.0f} GB/s from memory"
    )
    for name in given.shapes:
        for precision in given.precisions:
            compare(given.peers, name, precision, given.threads, given.rounds)
    if "gemma3-1b" in given.shapes:
        decode_by_context(given.rounds)


if __name__ == "__main__":
    main()
