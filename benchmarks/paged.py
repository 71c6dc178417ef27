"""A model of experts under a third of its size in memory, beside llama.cpp under the same cap.

The model is layers of Qwen3-30B-A3B's shape in Q4_K, on random weights. The cap is a memory cgroup,
which counts the page cache too. It is made inside the one that is named, which takes root.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from common import HERE, alternate, json_of, ratio

from samebits.util import host

HIDDEN, INNER, EXPERTS, VOCAB, CONTEXT, STREAMS = 2048, 768, 128, 40960, 4, (1, 16)
OURS = f"""
import json, sys
from samebits import LLM, SamplingParams
from samebits.tools.bench import decode_rate
llm = LLM(sys.argv[1], prepared_dir=sys.argv[2], max_model_len=512)
pager, found = llm.engine.parts.weights.backend.pager, {{}}
for streams in {STREAMS} if pager else ():
    found[f"decode {{streams}}"] = decode_rate(llm, streams, {CONTEXT}, 12)
params = SamplingParams(seed=0, max_tokens=8, logprobs=0)
[output] = llm.generate({{"prompt_token_ids": list(range(40))}}, params)
answer = [llm.fingerprint, output.outputs[0].token_ids, output.outputs[0].cumulative_logprob]
print(json.dumps(found | {{"answer": answer, "share": pager and pager.share}}))
"""


def write_model(path, layers):
    """Small weights, so that a row's experts follow its token, and routing is even."""
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.Q4_K
    blocks = random.integers(0, 256, (1 << 21, 144), np.uint8)
    blocks[:, :4] = np.float16([1e-5, 7.5e-5]).view(np.uint8)

    def matrix(*shape):
        count = np.prod(shape) // 256
        start = random.integers(len(blocks) - count)
        return blocks[start : start + count].reshape(*shape[:-1], -1)

    writer = gguf.GGUFWriter(path, "qwen3moe")
    sizes = {
        "block_count": layers,
        "context_length": 4096,
        "embedding_length": HIDDEN,
        "vocab_size": VOCAB,
    }
    sizes |= {"attention.head_count": 32, "attention.head_count_kv": 4, "feed_forward_length": 6144}
    sizes |= {"attention.key_length": 128, "attention.value_length": 128, "expert_count": EXPERTS}
    for key, value in (
        sizes | {"expert_used_count": 8, "expert_feed_forward_length": INNER}
    ).items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    table = gguf.quantize(
        random.standard_normal((VOCAB, HIDDEN), np.float32), gguf.GGMLQuantizationType.Q8_0
    )
    writer.add_tensor("token_embd.weight", table, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("output.weight", matrix(VOCAB, HIDDEN), raw_dtype=kind)
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    shapes = {"attn_q": (4096, HIDDEN), "attn_k": (512, HIDDEN), "attn_v": (512, HIDDEN)}
    shapes |= {"attn_output": (HIDDEN, 4096), "ffn_down_exps": (EXPERTS, HIDDEN, INNER)}
    shapes |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (EXPERTS, INNER, HIDDEN))
    norms = {"attn_norm": HIDDEN, "ffn_norm": HIDDEN, "attn_q_norm": 128, "attn_k_norm": 128}
    for layer in range(layers):
        router = random.standard_normal((EXPERTS, HIDDEN), np.float32) / 45
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
        for name, shape in shapes.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", matrix(*shape), raw_dtype=kind)
        for name, width in norms.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def capped(parent, size, folder):
    """Gives a function that runs a command under the cap, with none of `folder` in the page cache."""
    (group := parent / f"samebits-{os.getpid()}").mkdir()

    def run(*command):
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return json_of("sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs", *command)

    try:
        limits = (group / name for name in ("memory.max", "memory.limit_in_bytes"))
        next(filter(Path.exists, limits)).write_text(str(size))
        yield run
    finally:
        group.rmdir()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of the environment that has llama.cpp")
    parser.add_argument("cgroup", type=Path, help="the folder of this process's memory cgroup")
    parser.add_argument("--layers", type=int, default=18)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_model(model := Path(name, "model.gguf"), given.layers)
        cap, ours = (
            model.stat().st_size // 3,
            [sys.executable, "-c", OURS, model, Path(name, "prepared")],
        )
        resident = json_of(*ours)["answer"]
        theirs = [
            given.peers,
            HERE / "peers/measure.py",
            "llama.cpp in place",
            model,
            CONTEXT,
            host.usable_cores(),
            1,
            8,
            *STREAMS,
        ]
        with capped(given.cgroup, cap, Path(name)) as run:
            runs = alternate(
                {"samebits": partial(run, *ours), "llama.cpp": partial(run, *theirs)}, given.rounds
            )
    assert all(x["answer"] == resident for x in runs["samebits"]), "the bits differ"
    share = runs["samebits"][-1]["share"]
    print(
        f"{3 * cap / 1e9:.2f} GB under {cap / 1e9:.2f} GB, with {share:.0%} of the experts in memory: equal bits"
    )
    for case in (f"decode {streams}" for streams in STREAMS):
        rates = [[x[case] for x in runs[side]] for side in runs]
        medians = " against ".join(f"{statistics.median(x):.2f}" for x in rates)
        print(
            f"{case}: {medians}, a ratio of {ratio(*rates):.2f}; the rounds were {np.round(rates, 2).tolist()}"
        )


if __name__ == "__main__":
    main()
