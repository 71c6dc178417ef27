"""The fingerprint: a hash of everything that can change an answer, and of nothing that cannot."""

import json
import re
from dataclasses import asdict
from typing import Any

import llguidance
import numpy as np
import PIL
import xxhash

from ..checkpoints.base import Checkpoint
from ..checkpoints.pooling import Modules, read_modules
from ..execution.runner import Runner
from ..version import NUMERICS
from .processor import Processor


def take_fingerprint(
    checkpoint: Checkpoint, processor: Processor, runner: Runner, tensor_hashes: dict[str, str]
) -> str:
    config = runner.config
    identity = _of_activations(checkpoint, processor, runner, tensor_hashes) | _of_text(processor)
    identity |= {
        "llguidance": llguidance.__version__,
        "generation_config": checkpoint.generation_config,
        "max_model_len": config.max_model_len,
    }
    # These enter only where they apply, so that other models keep their fingerprints.
    if (modules := read_modules(checkpoint)) != Modules():
        identity["modules"] = asdict(modules) | {"obstacle": bool(modules.obstacle)}
    if config.pooler_config:
        identity["pooler_config"] = asdict(config.pooler_config)
    if config.logprobs_mode != "raw_logprobs":
        identity["logprobs_mode"] = config.logprobs_mode
    return _hash(identity)


def take_cache_identity(
    checkpoint: Checkpoint, processor: Processor, runner: Runner, tensor_hashes: dict[str, str]
) -> str:
    """Of what decides a cached block's bytes. Only some RoPEs depend on max_model_len."""
    angles = sorted(rope.at(np.ones(1, np.int32)).tobytes().hex() for rope in runner.trace.ropes)
    layout = {"block_size": runner.config.block_size, "angles": angles}
    return _hash(_of_activations(checkpoint, processor, runner, tensor_hashes) | layout)


def take_input_identity(processor: Processor) -> str:
    """Of what turns a request into tokens and tiles, which another process may do."""
    return _hash(_of_text(processor) | _of_images(processor))


def with_adapter(fingerprint: str, digest: bytes) -> str:
    return f"n{NUMERICS}-{xxhash.xxh3_128_hexdigest(fingerprint.encode() + digest)}"


def numerics_of(fingerprint: str) -> int | None:
    """The numerics version that a fingerprint names. Those of release 0.1.0 name none."""
    match = re.match(r"n(\d+)-", fingerprint)
    return int(match[1]) if match else None


def _of_activations(
    checkpoint: Checkpoint, processor: Processor, runner: Runner, tensor_hashes: dict[str, str]
) -> dict[str, Any]:
    """These are taken as loaded, so they cover dtype, hf_overrides and their like."""
    config = runner.config
    return _of_images(processor) | {
        "backend": runner.backend.identity,
        "tensors": tensor_hashes,
        "config": checkpoint.config,
        "quantization": config.quantization,
        "kv_cache_dtype": config.kv_cache_dtype,
        "num_loops": runner.loops,
        "kv_layout": config.kv_layout,
        "initial_state": config.initial_state,
    }


def _of_text(processor: Processor) -> dict[str, Any]:
    return {
        "tokenizer": processor.tokenizer.source,
        "tokenizer_config": processor.tokenizer.config,
        "chat_templates": processor.template.sources,
    }


def _of_images(processor: Processor) -> dict[str, Any]:
    if not processor.tiler:
        return {}
    return {"images": {"pillow": PIL.__version__, "tiles": processor.tiler.settings.values}}


def _hash(identity: dict[str, Any]) -> str:
    return f"n{NUMERICS}-{xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())}"
