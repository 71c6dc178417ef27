"""The models whose fingerprints and disk tiers are pinned in `data/released/`.

It uses only the public interface, so that it runs against the release that is being pinned:

    PYTHONPATH=tests python -m support.pinned tests/data/released/VERSION
"""

import json
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from samebits import LLM

from .checkpoints import AWKWARD, TINY
from .driving import greedy, random_tokens, run
from .families import CONFIGS
from .gguf_files import converted
from .goldens import digest
from .images import VISION, save_vision_files
from .pooling import ENCODERS, add_modules
from .training import write_adapter

MODELS = ("plain", "int8", "looped", "hybrid", "gguf", "pooling", "images", "adapter", "options")
MODELS_ON_DISK = ("looped", "hybrid", "adapter")
DISK_OPTIONS = {"block_size": 8, "max_num_batched_tokens": 8}
DISK_PROMPT = random_tokens(17)


@contextmanager
def fixed_library_versions():
    with mock.patch("llguidance.__version__", "1.0.0"), mock.patch("PIL.__version__", "1.0.0"):
        yield


def open_model(name, folder, **options):
    """`folder` is an empty one, for the model's files."""

    def seeded(config, **own):
        (folder / "config.json").write_text(json.dumps(config))
        return LLM(folder, device="cpu", load_format="dummy", **own, **options)

    llama = AWKWARD | {"model_type": "llama", "dtype": "bfloat16"}
    match name:
        case "plain":
            return seeded(llama)
        case "int8":
            return seeded(llama, quantization="int8")
        case "hybrid":
            return seeded(CONFIGS["lfm2"])
        case "pooling":
            add_modules(folder, {"pooling_mode_cls_token": True}, "Normalize", max_seq_length=99)
            return seeded(ENCODERS["bert"], pooler_config={"dimensions": 7})
        case "images":
            save_vision_files(folder, "idefics3")
            return seeded(VISION["idefics3"])
        case "gguf":
            model = converted("llama", folder)
        case "adapter":
            model = write_adapter(folder, TINY / "ouro").lora_path
        case "looped":
            model = TINY / "ouro"
        case "options":
            model = TINY / "huginn"
            options |= {"num_loops": 2, "initial_state": "zeros", "kv_cache_dtype": "float32"}
            options |= {"max_model_len": 64, "logprobs_mode": "processed_logprobs"}
    return LLM(model, device="cpu", **options)


def ask_through_disk(name, folder, kv_cache_dir):
    """One request that stores, or finds, blocks and their scores."""
    with (
        fixed_library_versions(),
        open_model(name, folder, kv_cache_dir=kv_cache_dir, **DISK_OPTIONS) as llm,
    ):
        return run(llm, DISK_PROMPT, greedy(2, prompt_logprobs=1))


def record(target):
    fingerprints, answers = {}, {}
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder, fixed_library_versions():
            fingerprints[name] = open_model(name, Path(folder)).fingerprint
    for name in MODELS_ON_DISK:
        with tempfile.TemporaryDirectory() as folder:
            answers[name] = digest(ask_through_disk(name, Path(folder), target / "disk"))
    for file, values in {"fingerprints.json": fingerprints, "disk.json": answers}.items():
        with (target / file).open("x") as stored:
            stored.write(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
