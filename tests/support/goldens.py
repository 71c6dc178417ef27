"""The cases whose bits are pinned, and their recorder. It uses only the public interface, so that
it runs against any release:

    PYTHONPATH=tests python -m support.goldens FAMILY...

Before numerics version 3 a seed was the noise key, so there `seed` stands for `noise_key`.
The recorder adds cases. It replaces a digest only with --correct, which needs a new numerics
version: see docs/contributing.md.
"""

import argparse
import hashlib
import itertools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samebits import LLM, SamplingParams, StructuredOutputsParams

from .checkpoints import DATA, LOOPED, ORDINARY, REAL, TINY
from .families import CONFIGS, COSTLY
from .images import VISION, save_vision_files, seeing
from .pooling import ENCODERS

FOLDER = DATA / "goldens"
FAMILIES = [*ORDINARY, *LOOPED, "smollm2", *CONFIGS, *ENCODERS, *VISION]

# Sums are deeper than one run of 512 inputs, and the prompt passes three groups of 64 positions.
HIDDEN, INNER, PROMPT_TOKENS = 528, 1101, 201
WIDE = {
    "vocab_size": 301,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
}
WIDE_HUGINN = {
    "n_embd": HIDDEN,
    "intermediate_size": INNER,
    "n_heads": 6,
    "num_key_value_heads": 6,
    "head_dim": HIDDEN // 6,
    "block_size": 512,
    "mean_recurrence": 2,
    "n_layers_in_prelude": 1,
    "n_layers_in_recurrent_block": 1,
    "n_layers_in_coda": 1,
}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA_VARIANTS = {
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied": {"tie_word_embeddings": True},
    "head_dim 128": {"head_dim": 128},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn rope": {"rope_scaling": {"type": "yarn", **TRAINED}},
    "llama3 rope": {
        "rope_scaling": {"type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, **TRAINED}
    },
}

# Kernels are shared, so most families need only meet each type and precision once.
ONE_OF_EACH = (
    "bfloat16, plain, auto cache",
    "float32, plain, float32 cache",
    "bfloat16, int8, auto cache",
    "float16, int4, float32 cache",
)

SCORED = {"max_tokens": 10, "ignore_eos": True, "logprobs": 3}
REQUESTS = {
    "greedy": {"temperature": 0, "prompt_logprobs": 1},
    "sampled": {"temperature": 0.9, "noise_key": 5, "n": 2},
    "filtered": {
        "temperature": 1.3,
        "noise_key": 6,
        "top_k": 50,
        "top_p": 0.9,
        "min_p": 0.02,
        "repetition_penalty": 1.2,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
        "logit_bias": {7: 1.5},
    },
}
TASKS = ("embed", "token_embed")
SHALLOW = {
    "nanbeige": {"max_loops": 1},
    "ouro": {"exit_threshold": 0.6},
    "huginn": {"max_loops": 1},
    "dory": {"max_loops": 1},
    "hrm_text": {"max_loops": 1},
}
TEXT = "The keeper counted 214 stairs, two letters and 天气, then asked about the waves. " * 8


class Case(NamedTuple):
    """One golden.

    With a config, the weights are seeded. Otherwise `model` is a stored checkpoint.
    """

    options: dict
    config: dict | None = None
    model: object = None


def wide_config(family):
    if family == "distilbert":
        return ENCODERS[family] | {"dim": HIDDEN, "hidden_dim": INNER}
    if family in ENCODERS:
        return ENCODERS[family] | {"hidden_size": HIDDEN, "intermediate_size": INNER}
    if family in VISION:
        return VISION[family]
    if family in CONFIGS:
        wider = {"hidden_size": HIDDEN, "n_embd": HIDDEN, "head_dim": 24, "sliding_window": 70}
        wider |= dict.fromkeys(("intermediate_size", "n_inner", "moe_intermediate_size"), INNER)
        if family in COSTLY:
            del wider["moe_intermediate_size"]
        config = CONFIGS[family] | {key: x for key, x in wider.items() if key in CONFIGS[family]}
        return config | {"phi3": {"head_dim": 22}, "qwen3_moe": {"num_experts": 5}}.get(family, {})
    if family in ORDINARY:
        return {"model_type": family} | WIDE
    config = json.loads((TINY / family / "config.json").read_text())
    return config | (WIDE_HUGINN if family == "huginn" else WIDE)


def cases_of(family):
    precisions = {
        f"{quantization or 'plain'}, {cache} cache": {
            "quantization": quantization,
            "kv_cache_dtype": cache,
        }
        for quantization, cache in itertools.product((None, "int8", "int4"), ("auto", "float32"))
    }
    if family == "smollm2":
        return {name: Case(options, model=REAL) for name, options in precisions.items()}
    config = wide_config(family)
    cases = {
        f"{dtype}, {name}": Case(options, config | {"dtype": dtype})
        for dtype in ("bfloat16", "float16", "float32")
        for name, options in precisions.items()
        if family in ORDINARY + LOOPED or f"{dtype}, {name}" in ONE_OF_EACH
    }
    if family == "llama":
        cases |= {name: Case({}, config | changes) for name, changes in LLAMA_VARIANTS.items()}
    if family == "hrm_text":
        cases["two-way prompt"] = Case({}, config | {"prefix_lm": True})
    if family in LOOPED:
        cases["stored"] = Case({}, model=TINY / family)
        cases["stored, shared layout"] = Case({"kv_layout": "shared"}, model=TINY / family)
    return cases


def compute(family, case, **schedule):
    """A digest for each request of a case."""
    requests = dict(REQUESTS)
    if case.config and case.config.get("prefix_lm"):
        requests["greedy"] = {"temperature": 0}
    if family in SHALLOW:
        requests["shallow"] = {"temperature": 0} | SHALLOW[family]
    prompt = {"prompt_token_ids": [5 + i * i % 251 for i in range(PROMPT_TOKENS)]}
    if family == "smollm2":
        form = StructuredOutputsParams(regex="[A-Z][a-z ]{60}")
        prompt, requests["grammar"] = TEXT, {"noise_key": 7, "structured_outputs": form}
    with tempfile.TemporaryDirectory() as folder:
        if family in VISION:
            save_vision_files(Path(folder), family)
            pixels = (np.arange(23 * 40 * 3) ** 2 % 251).astype(np.uint8).reshape(23, 40, 3)
            prompt = seeing(family, "Look: ", pixels, " and ", pixels[:, :9], "?")
        if case.config:
            Path(folder, "config.json").write_text(json.dumps(case.config))
            llm = LLM(folder, device="cpu", load_format="dummy", **case.options, **schedule)
        else:
            llm = LLM(case.model, device="cpu", **case.options, **schedule)
    with llm:
        if family in ENCODERS:
            outputs = {
                task: llm.encode(prompt, pooling_task=task, use_tqdm=False) for task in TASKS
            }
            return {task: short_hash(x.outputs.data.tolist()) for task, [x] in outputs.items()}
        params = [SamplingParams(**SCORED | fields) for fields in requests.values()]
        outputs = llm.generate([prompt] * len(params), params, use_tqdm=False)
    return dict(zip(requests, map(digest, outputs), strict=True))


def digest(output):
    """Two digests, so that a failure shows whether tokens moved or only logprob bits."""
    tokens = [output.prompt_token_ids, [(x.token_ids, x.exit_loops) for x in output.outputs]]
    positions = [*(output.prompt_logprobs or [None])[1:]]
    positions += [entries for choice in output.outputs for entries in choice.logprobs]
    bits = [sorted((t, x.rank, x.logprob.hex()) for t, x in each.items()) for each in positions]
    return f"{short_hash(tokens)} {short_hash(bits)}"


def short_hash(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def recorded(family):
    path = FOLDER / f"{family}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(family, correcting):
    goldens = recorded(family)
    for name, case in cases_of(family).items():
        found = compute(family, case)
        if goldens.get(name, found) != found and not correcting:
            raise SystemExit(f"{family}, {name}: the bits have changed; find the cause")
        goldens[name] = found
    lines = (f" {json.dumps(name)}: {json.dumps(found)}" for name, found in goldens.items())
    (FOLDER / f"{family}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f'"{family}": "{short_hash(goldens)}",')


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("families", nargs="+", choices=FAMILIES)
    parser.add_argument("--correct", action="store_true")
    arguments = parser.parse_args()
    for family in arguments.families:
        record(family, arguments.correct)
