"""The fingerprint: a hash of everything that can change an answer, and of nothing that cannot."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import llguidance
import numpy as np
import PIL
import xxhash

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.config.pooling import Modules, read_modules
from ..execution.runner import Runner
from ..intake.processor import Processor
from ..version import CACHE_NUMERICS, NUMERICS

# The keys of the hash are a stored format. These are the users' names for some of them.
PART_NAMES = {"tensors": "weights", "chat_templates": "chat_template", "backend": "device"}
RELEASE_PARTS = ("numerics", "llguidance", "images")  # the parts that an upgrade can change
LONGEST_SHOWN = 40  # characters of a part that stands for itself


class Fingerprint(NamedTuple):
    value: str
    parts: dict[str, Any]  # so that two fingerprints can say where they differ


def library_versions() -> dict[str, str]:
    """The installed versions of the libraries that can change an answer."""
    return {"llguidance": llguidance.__version__, "pillow": PIL.__version__}


def take_fingerprint(
    checkpoint: Checkpoint,
    processor: Processor,
    runner: Runner,
    tensor_hashes: dict[str, str],
    libraries: Mapping[str, str] | None = None,
) -> Fingerprint:
    """The fingerprint, as it would be under `libraries`: by default, the installed versions."""
    config, libraries = runner.config, {**library_versions(), **(libraries or {})}
    identity = _of_activations(checkpoint, runner, tensor_hashes) | _of_text(processor)
    identity |= _of_images(processor, libraries) | {
        "llguidance": libraries["llguidance"],
        "generation_config": checkpoint.generation_config,
        "max_model_len": config.max_model_len,
    }
    # These keys appear only where they apply, so that other models keep their fingerprints.
    if (modules := read_modules(checkpoint)) != Modules():
        identity["modules"] = modules.identity()
    if config.pooler_config:
        identity["pooler_config"] = pooler = asdict(config.pooler_config)
        if kept := pooler.pop("truncate_prompt_tokens"):
            identity["truncate_prompt_tokens"] = kept
    if config.logprobs_mode != "raw_logprobs":
        identity["logprobs_mode"] = config.logprobs_mode
    parts = {PART_NAMES.get(name, name): _shortened(value) for name, value in identity.items()}
    return Fingerprint(_hash(identity, NUMERICS), parts | {"numerics": NUMERICS})


def take_cache_identity(
    checkpoint: Checkpoint, processor: Processor, runner: Runner, tensor_hashes: dict[str, str]
) -> str:
    """A hash of all that decides a cached block's bytes.

    It covers RoPE's angles in place of max_model_len, since only some RoPEs depend on that.
    """
    angles = sorted(rope.at(np.ones(1, np.int32)).tobytes().hex() for rope in runner.trace.ropes)
    layout = {"block_size": runner.config.block_size, "angles": angles}
    identity = _of_activations(checkpoint, runner, tensor_hashes) | layout
    return _hash(identity | _of_images(processor, library_versions()), CACHE_NUMERICS)


def take_input_identity(processor: Processor) -> str:
    """A hash of all that turns a request into tokens and tiles, which another process may do."""
    return _hash(_of_text(processor) | _of_images(processor, library_versions()), NUMERICS)


def _of_activations(
    checkpoint: Checkpoint, runner: Runner, tensor_hashes: dict[str, str]
) -> dict[str, Any]:
    """The settings that decide activations.

    They are taken as loaded, so they cover dtype and hf_overrides.
    """
    config = runner.config
    return {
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
    defaults = processor.template.defaults
    return {
        "tokenizer": processor.tokenizer.source,
        "tokenizer_config": processor.tokenizer.config,
        "chat_templates": processor.template.sources,
    } | ({"default_chat_template_kwargs": defaults} if defaults else {})


def _of_images(processor: Processor, libraries: Mapping[str, str]) -> dict[str, Any]:
    if not processor.tiler:
        return {}
    return {"images": {"pillow": libraries["pillow"], "tiles": processor.tiler.settings.values}}


def _shortened(part: Any) -> Any:
    """A short number or name as it is, and anything else as its digest."""
    if isinstance(part, int | None) or (isinstance(part, str) and len(part) <= LONGEST_SHOWN):
        return part
    text = part if isinstance(part, str) else json.dumps(part, sort_keys=True)
    return xxhash.xxh3_64_hexdigest(text.encode(errors="surrogatepass"))


def _hash(identity: dict[str, Any], numerics: int) -> str:
    return f"n{numerics}-{xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())}"
