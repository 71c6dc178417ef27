"""Tries the CUDA kernels against the CPU's, the first time that a kind of GPU is used."""

import contextlib
import hashlib
import json
import logging
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backends import cuda
from ..backends.base import Backend
from ..backends.cuda.backend import CudaBackend, open_device
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.opening import open_checkpoint
from ..config import EngineConfig
from ..loading.devices import cpu_backend
from ..loading.startup import load
from ..params import SamplingParams
from ..util.files import cache_folder
from .core import Engine

log = logging.getLogger(__name__)

SIZES = {"vocab_size": 128, "hidden_size": 192, "intermediate_size": 64, "head_dim": 32}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"max_position_embeddings": 128, "num_experts_per_tok": 2}
# Together these models use every operation. Each row takes all experts and selects all positions,
# so that rounding cannot change a choice.
MODELS: list[dict[str, Any]] = [
    {"model_type": "gpt_oss", "num_local_experts": 2, "sliding_window": 16},
    {
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 2,
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
    {
        "model_type": "deepseek_v4",
        "num_key_value_heads": 1,
        "compress_ratios": [0, 4],
        "num_hash_layers": 0,
        "sliding_window": 16,
        "index_topk": 16,
        "qk_rope_head_dim": 8,
        **dict.fromkeys(("n_routed_experts", "index_n_heads", "o_groups", "hc_mult"), 2),
        **dict.fromkeys(("q_lora_rank", "o_lora_rank", "moe_intermediate_size"), 64),
        "index_head_dim": 32,
    },
]
PROMPT = [i * i % 127 for i in range(40)]
TOLERANCE = 0.1  # the largest mean error, as a share of the logprobs' standard deviation


def cuda_backend(config: EngineConfig) -> CudaBackend:
    device = open_device(config.gpu_memory_utilization)
    return CudaBackend(device, compute_in_float32=config.computes_in_float32)


def find_fault(config: EngineConfig) -> str | None:
    """What is wrong with the kernels on this GPU, if anything is. A pass is remembered."""
    options = EngineConfig(
        load_format="dummy",
        kv_cache_dtype=config.kv_cache_dtype,
        quantization=config.quantization,
        num_blocks=16,
        max_num_seqs=1,
        max_num_batched_tokens=64,
    )
    try:
        if (passed := _record_of(options)).exists():
            return None
        log.info("Trying the CUDA kernels against the CPU's; later runs skip this")
        fault = next(filter(None, (_try(SIZES | model, options) for model in MODELS)), None)
    except Exception as error:  # from Triton's compiler, the driver or a kernel
        return f"its kernels fail to run ({type(error).__name__}: {error})"
    if not fault:
        with contextlib.suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return fault


def _record_of(options: EngineConfig) -> Path:
    sources = sorted(Path(cuda.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(f"{cuda_backend(options).identity} {options.quantization}".encode())
    digest.update(b"".join(path.read_bytes() for path in sources))
    return cache_folder() / f"gpu-passed-{digest.hexdigest()[:32]}"


def _try(model: dict[str, Any], options: EngineConfig) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model | {"dtype": "bfloat16"}))
        checkpoint, chunked = open_checkpoint(folder), replace(options, max_num_batched_tokens=23)
        expected = _logprobs(checkpoint, options, cpu_backend(options))
        found, in_chunks = (_logprobs(checkpoint, x, cuda_backend(x)) for x in (options, chunked))
    error = statistics.fmean(abs(a - b) for a, b in zip(found, expected, strict=True))
    if not error <= TOLERANCE * statistics.pstdev(expected):
        return f"its kernels disagree with the CPU's, by {error:.2g} in a logprob"
    return None if found == in_chunks else "its answers depend on how a prompt is chunked"


def _logprobs(checkpoint: Checkpoint, options: EngineConfig, backend: Backend) -> list[float]:
    """The logprob of each prompt token, and then of the best token after the prompt."""
    with contextlib.closing(Engine(load(checkpoint, options, backend))) as engine:
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=0, prompt_logprobs=0)
        engine.add_request("trial", PROMPT, params)
        while not (outputs := engine.step()):
            pass
    [output] = outputs
    pairs = zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
    return [
        *(entries[token].logprob for token, entries in pairs),
        output.outputs[0].cumulative_logprob,
    ]
