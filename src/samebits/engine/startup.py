"""Start-up: picks the back end, loads the model, sizes the cache and takes the fingerprint."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import llguidance
import xxhash

from ..backends.base import Backend
from ..backends.cuda.runtime import probe
from ..chat.template import ChatTemplate
from ..checkpoints.base import Checkpoint
from ..config import EngineConfig
from ..execution.drafting.base import Drafter
from ..execution.drafting.loader import DrafterLoader
from ..execution.runner import Runner, cache_spec
from ..layers.model import Model
from ..models import Loader
from ..text.tokenizer import Tokenizer
from ..util import checks, host
from ..version import VERSION
from .intake import ModelInfo, generation_defaults

log = logging.getLogger(__name__)

WORKING_MEMORY = 256 << 20  # left for activations, logits and Python


@dataclass(frozen=True)
class Loaded:
    config: EngineConfig  # with max_model_len and num_blocks settled
    info: ModelInfo
    runner: Runner
    tokenizer: Tokenizer
    template: ChatTemplate
    drafter: Drafter | None


def load(checkpoint: Checkpoint, config: EngineConfig, chat_template: str | None = None) -> Loaded:
    tokenizer = Tokenizer(checkpoint)
    template = ChatTemplate(checkpoint, tokenizer, chat_template)
    defaults = generation_defaults(checkpoint.generation_config)
    backend = _create_backend(config)
    loader = Loader(checkpoint, backend, config.quantization)
    _check_loops(loader.outline, config)
    longest = longest_sequence(loader.outline, config)
    drafting = DrafterLoader(config, tokenizer, loader, backend)
    model, weights_hash = loader.load(dummy=config.load_format == "dummy")
    block_bytes = drafting.load_weights()

    spec = cache_spec(model, config, backend)
    block_bytes += spec.block_bytes
    num_blocks = _count_blocks(config, block_bytes, longest, backend)
    if (held := num_blocks * config.block_size) < longest:
        if config.max_model_len:
            raise ValueError(
                f"max_model_len is {longest}, but the cache holds only {held} tokens; lower it, "
                "or raise num_blocks or kv_cache_memory_bytes"
            )
        log.warning("max_model_len is lowered from %d to %d, which the cache holds", longest, held)
        longest = held
    log.info("The cache holds %d tokens (%.2f GiB)", held, num_blocks * block_bytes / 2**30)
    config = replace(
        config,
        max_model_len=longest,
        num_blocks=num_blocks,
        kv_cache_memory_bytes=None,
        long_prefill_token_threshold=min(config.long_prefill_token_threshold, longest),
    )
    runner = Runner(model, backend, config, num_blocks)

    # Everything that can change an answer, and nothing that cannot.
    identity = [
        *(
            VERSION,
            llguidance.__version__,
            backend.identity,
            weights_hash,
            checkpoint.config,
            checkpoint.generation_config,
        ),
        *(
            tokenizer.source,
            tokenizer.config,
            template.sources,
            config.load_format,
            config.quantization,
        ),
        *(spec.dtype.name, runner.loops, config.kv_layout, config.initial_state, longest),
    ]
    fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())
    eos_ids = _eos_ids(checkpoint, tokenizer, model)
    has_gate = model.exit_gate is not None
    info = ModelInfo(
        fingerprint,
        model.sizes.vocab,
        longest,
        runner.loops,
        has_gate,
        template.thinks,
        eos_ids,
        defaults,
    )
    return Loaded(config, info, runner, tokenizer, template, drafting.drafter(runner))


def _create_backend(config: EngineConfig) -> Backend:
    if _wants_cuda(config):
        from ..backends.cuda.backend import CudaBackend, open_device  # PyTorch is slow to import

        device = open_device(config.gpu_memory_utilization)
        return CudaBackend(device, float32=config.kv_cache_dtype == "float32")
    from ..backends.cpu.backend import CpuBackend  # Numba is slow to import

    cores = host.usable_cores()
    log.info("Using %d threads; %d cores are usable", config.threads or cores, cores)
    return CpuBackend(config.threads or cores)


def _wants_cuda(config: EngineConfig) -> bool:
    if config.device == "cuda":
        if obstacle := probe.obstacle():
            raise ValueError(f'device="cuda" is not available: {obstacle}')
        return True
    if config.device == "cpu" or probe.interpreting() or not probe.count_gpus():
        return False
    return auto_takes_gpu(config, probe.obstacle)


def auto_takes_gpu(config: EngineConfig, find_obstacle: Callable[[], str | None]) -> bool:
    """What device="auto" decides, and says, where there is a GPU."""
    if obstacle := "quantization has no CUDA kernels" if config.quantization else find_obstacle():
        log.warning("Using the CPU although there is a GPU: %s", obstacle)
        return False
    log.warning('Using the CUDA back end, which is untested on hardware; device="cpu" avoids it')
    return True


def _check_loops(model: Model, config: EngineConfig) -> None:
    if not model.looped and (config.num_loops or 1) > 1:
        raise ValueError(f"num_loops is {config.num_loops}, but this model is not a looped one")
    if model.looped and config.kv_layout == "shared":
        log.warning('kv_layout="shared" is not how this model was trained; quality can collapse')


def longest_sequence(model: Model, config: EngineConfig) -> int:
    limit, cause = model.rope.max_len, "the model's context length"
    if model.sliding_window and model.sliding_window < limit:
        # Within one window, sliding attention is full attention.
        limit, cause = model.sliding_window, "the model's sliding window"
        if not config.max_model_len:
            log.warning("max_model_len is capped at %d, %s", limit, cause)
    if config.max_model_len and config.max_model_len > limit:
        checks.refuse("max_model_len", f"at most {limit}, {cause}", config.max_model_len)
    return config.max_model_len or limit


def _count_blocks(config: EngineConfig, block_bytes: int, longest: int, backend: Backend) -> int:
    free = backend.free_memory()
    if config.num_blocks or config.kv_cache_memory_bytes:
        size = config.kv_cache_memory_bytes or (config.num_blocks or 0) * block_bytes
        if size > free:
            name = "num_blocks" if config.num_blocks else "kv_cache_memory_bytes"
            raise ValueError(
                f"{name} asks for a cache of {size / 2**30:.2f} GiB, but only {free / 2**30:.2f} "
                "GiB of memory is free"
            )
        blocks = size // block_bytes
    else:
        # The back end's share of what is left, or more if one whole sequence needs it.
        room, one = (free - WORKING_MEMORY) // block_bytes, -(-longest // config.block_size)
        share = min(int(room * backend.cache_share), one * max(config.max_num_seqs or 0, 128))
        blocks = max(share, min(one, room * 4 // 5))
    if blocks < 1:
        raise ValueError(f"the memory for the cache does not hold one block of {block_bytes} bytes")
    return blocks


def _eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, model: Model) -> frozenset[int]:
    """Every end token that any file declares."""
    found = tokenizer.ids_of(tokenizer.named.get("eos_token", ""), *model.extra_eos)
    for config in (checkpoint.config, checkpoint.generation_config):
        if (declared := config.get("eos_token_id")) is not None:
            listed = declared if isinstance(declared, list) else [declared]
            found.update(checks.token_ids("eos_token_id", listed))
    return frozenset(found)
