"""Looped, latent and sparse families beside llama.cpp, on the very same Q4_0 files.

Each model is a few layers of a released shape, with random weights and a smaller vocabulary.
llama.cpp's converter and quantiser make the files, once.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import CACHE, HERE, SAMEBITS, alternate, json_of, output_of, ratio, seconds_of

from samebits import LLM, SamplingParams
from samebits.util import host

CASES, VOCAB, LONG = ("prefill", "decode 1", "decode 16"), 40960, 2048
LOOP = {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 64, "is_varloop": False}
SHAPES = {  # transformers' defaults give the other sizes
    "inkling-2-mini": {
        "model_type": "inkling2_loop_text",
        "num_hidden_layers": 4,
        "n_layers_per_attn_res_block": 1,
        "layer_types": ["hybrid_sliding"] * 3 + ["hybrid"],
        "loop_config": LOOP,
        "unpadded_vocab_size": VOCAB,
    },
    "glm-4.7-flash": {
        "model_type": "glm4_moe_lite",
        "num_hidden_layers": 5,
        "first_k_dense_replace": 1,
        "scoring_func": "sigmoid",
    },
    "qwen4": {
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 4,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 100_000,
        "split_ngram_parts": 4,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
}
CONVERT = """
import json, sys, pathlib, conversion, gguf
folder = pathlib.Path(sys.argv[1])
config = json.loads((folder / "config.json").read_text())
family = conversion.get_model_class(config["architectures"][0])
family.set_vocab = lambda self: (
    self.gguf_writer.add_tokenizer_model("none"), self.gguf_writer.add_vocab_size(config["vocab_size"])
)
family.no_mtp = True
family(folder, gguf.LlamaFileType.MOSTLY_BF16, folder / "16.gguf", hparams=config).write()
"""
QUANTIZE = """
import ctypes, sys, llama_cpp as api
options = api.llama_model_quantize_default_params()
options.ftype = api.LLAMA_FTYPE_MOSTLY_Q4_0
# On a CPU with AMX, llama.cpp cannot run these two in Q4_0. A Q4_K_M file has the first in Q5_0 too.
overrides = (api.llama_model_tensor_override * 2)((b"attn_[kv]_b", api.GGML_TYPE_Q5_0))
options.tt_overrides = overrides
sys.exit(api.llama_model_quantize(*(x.encode() for x in sys.argv[1:]), ctypes.byref(options)))
"""


def save_random(folder, shape):
    """Embeddings outweigh a layer's output, so a row's experts follow its token."""
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    config = transformers.AutoConfig.for_model(**shape, vocab_size=VOCAB, eos_token_id=2)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    pool = torch.randn((1 << 24) + 1, generator=torch.Generator().manual_seed(0)).bfloat16()
    for nth, (name, tensor) in enumerate(model.named_parameters()):
        scale = (
            0.1 if tensor.ndim == 1 else 1 if "embed_tokens" in name else tensor.shape[-1] ** -0.5
        )
        values = pool.roll(1009 * nth) * scale + (
            "norm" in name and "qwen" not in config.model_type
        )
        for piece in tensor.data.view(-1).split(len(values)):
            piece.copy_(values[: len(piece)])
    model.save_pretrained(folder)
    text = (folder / "config.json").read_text().replace("indexed_attention", "full_attention")
    (folder / "config.json").write_text(json.dumps(json.loads(text)))


def file_of(name, peers, source):
    if not (path := CACHE / f"{name}-q4_0.gguf").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as temporary:
            save_random(folder := Path(temporary), SHAPES[name])
            search = f"PYTHONPATH={source}{os.pathsep}{source / 'gguf-py'}"
            output_of("env", search, sys.executable, "-c", CONVERT, folder)
            output_of(peers, "-c", QUANTIZE, folder / "16.gguf", folder / "4.gguf")
            (folder / "4.gguf").rename(path)
    return path


def compare(peers, file, context, threads, rounds):
    with tempfile.TemporaryDirectory(dir=CACHE) as prepared:
        own = ["--context", context, "--threads", threads, "--repeats", 1, "--batch", 1, 16]
        own += ["--no-enable-prefix-caching", "--max-num-batched-tokens", 512, "--json"]
        own += ["--map-weights", "--prepared-dir", prepared]
        theirs = ["llama.cpp", file, context, threads, 1, 512, 1, 16]
        contestants = {
            "samebits": partial(json_of, *SAMEBITS, "bench", file, *own),
            "llama.cpp": partial(json_of, peers, HERE / "peers/measure.py", *theirs),
        }
        runs = alternate(contestants, rounds)
    cells = []
    for case in CASES:
        ours, theirs = ([x[case] for x in runs[engine]] for engine in contestants)
        rates = f"{statistics.median(ours):.1f}, {statistics.median(theirs):.1f}"
        cells.append(f"**{ratio(ours, theirs):.2f}×** ({rates})")
    print(f"| {file.stem} | {' | '.join(cells)} |", flush=True)


def latent_by_threads(file, threads, rounds):
    """How a single decode's time grows with its context, which is the time that attention takes."""
    options = {"max_num_batched_tokens": 512, "max_model_len": 4096}
    prompt = list(range(LONG))

    def step_seconds(llm, context):
        """After the first round, the prompt comes from the prefix cache."""
        llm.engine.add_request("", {"prompt_token_ids": prompt[:context]}, params)
        while not llm.engine.step():
            pass
        seconds = statistics.median(seconds_of(llm.engine.step) for _ in range(20))
        llm.engine.abort_request("")
        return seconds

    def growth(llm):
        return step_seconds(llm, LONG) - step_seconds(llm, 16)

    params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
    engines = {count: LLM(file, threads=count, **options) for count in (1, threads)}
    runs = alternate({count: partial(growth, llm) for count, llm in engines.items()}, rounds)
    for count, seconds in runs.items():
        print(f"{count} threads: {LONG} positions add {1000 * statistics.median(seconds):.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of the environment that has llama.cpp")
    parser.add_argument("source", type=Path, help="llama.cpp's source, for its converter")
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--context", type=int, default=16)
    parser.add_argument("--by-threads", action="store_true", help="time latent attention instead")
    given, threads = parser.parse_args(), host.usable_cores()
    if given.by_threads:
        file = file_of("glm-4.7-flash", given.peers, given.source)
        return latent_by_threads(file, threads, given.rounds)
    for name in given.shapes:
        file = file_of(name, given.peers, given.source)
        compare(given.peers, file, given.context, threads, given.rounds)


if __name__ == "__main__":
    main()
