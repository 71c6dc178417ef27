"""Start-up: checks the options against the model, loads it, and sizes the cache."""

import logging
from dataclasses import dataclass, replace

from ..backends.base import Backend
from ..checkpoints.base import Checkpoint
from ..checkpoints.generation import sampling_defaults
from ..checkpoints.loader import Loader
from ..checkpoints.settings import Settings
from ..config import EngineConfig
from ..execution.drafting.base import Drafter
from ..execution.drafting.loader import check_drafter, create_drafter
from ..execution.model_trace import ModelTrace
from ..execution.runner import Runner
from ..layers.model import Model
from ..models import find_family
from ..scheduling.pacing import MOST_TOKENS
from ..text.tokenizer import Tokenizer
from ..util import checks
from .devices import create_backend
from .fingerprint import take_fingerprint
from .intake import Intake, ModelInfo
from .processor import Processor

log = logging.getLogger(__name__)

WORKING_MEMORY = 256 << 20  # left for activations, logits and Python, at the default budget


@dataclass(frozen=True, kw_only=True)
class Loaded:
    config: EngineConfig  # with max_model_len and num_blocks settled
    intake: Intake
    runner: Runner
    drafter: Drafter | None


def load(checkpoint: Checkpoint, config: EngineConfig) -> Loaded:
    """All that can be refused is refused before any weights are read."""
    processor = Processor(checkpoint, config)
    defaults = sampling_defaults(checkpoint.generation_config)
    backend = create_backend(config)
    target = open_model(checkpoint, backend, config)
    config = _settle_loops(target.dry_model, config)
    trace = ModelTrace(target.dry_model, config)
    longest = longest_sequence(target.dry_model, config)
    block_bytes = trace.block_bytes(backend)

    speculation, draft = config.speculative_config, None
    if speculation:
        check_drafter(speculation, trace.loops)
    if speculation and speculation.model:
        draft = _open_draft_model(speculation.model, processor.tokenizer, backend, config)
        block_bytes += ModelTrace(draft.dry_model, _for_draft(config)).block_bytes(backend)

    model, tensor_hashes = target.load(config.load_format)
    draft_model = draft.load(config.load_format)[0] if draft else None
    config = _size_cache(config, block_bytes, longest, backend)
    runner = Runner(model, backend, config)
    draft_runner = Runner(draft_model, backend, _for_draft(config)) if draft_model else None

    info = ModelInfo(
        fingerprint=take_fingerprint(checkpoint, tensor_hashes, processor, runner),
        vocab=runner.vocab,
        max_model_len=config.max_model_len or longest,
        num_loops=runner.loops,
        has_exit_gate=model.exit_gate is not None,
        thinks=processor.template.thinks,
        eos_ids=_eos_ids(checkpoint, processor.tokenizer, model),
        defaults=defaults,
    )
    drafter = create_drafter(speculation, runner, draft_runner) if speculation else None
    intake = Intake(info, processor, config)
    return Loaded(config=config, intake=intake, runner=runner, drafter=drafter)


def open_model(checkpoint: Checkpoint, backend: Backend, config: EngineConfig) -> Loader[Model]:
    """Reads config.json and no weights."""
    family = find_family(Settings(checkpoint.config))
    loader = Loader(checkpoint, family, backend, config.quantization, config.dtype)
    ModelTrace(loader.dry_model, config).require(backend)
    return loader


def _open_draft_model(
    name: str, tokenizer: Tokenizer, backend: Backend, config: EngineConfig
) -> Loader[Model]:
    checkpoint = Checkpoint(name, download_dir=config.download_dir)
    own = Tokenizer(checkpoint)
    borrows = config.tokenizer and not own.present
    if not borrows and own.vocabulary() != tokenizer.vocabulary():
        raise ValueError(
            f"the draft model {name} has another tokenizer than the target, so its token ids mean "
            "other text"
        )
    return open_model(checkpoint, backend, _for_draft(config))


def _for_draft(config: EngineConfig) -> EngineConfig:
    return replace(config, num_loops=None)


def _size_cache(
    config: EngineConfig, block_bytes: int, longest: int, backend: Backend
) -> EngineConfig:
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
    return replace(
        config,
        max_model_len=longest,
        num_blocks=num_blocks,
        kv_cache_memory_bytes=None,
        long_prefill_token_threshold=min(config.long_prefill_token_threshold, longest),
    )


def _settle_loops(model: Model, config: EngineConfig) -> EngineConfig:
    if not model.looped and (config.num_loops or 1) > 1:
        raise ValueError(f"num_loops is {config.num_loops}, but this model is not a looped one")
    if model.looped and config.kv_layout == "shared":
        log.warning('kv_layout="shared" is not how this model was trained; quality can collapse')
    elif config.kv_layout == "shared":
        log.warning('kv_layout="shared" has no effect, since this model is not a looped one')
        return replace(config, kv_layout="last_exited")
    return config


def longest_sequence(model: Model, config: EngineConfig) -> int:
    limit, cause = model.max_len, "the model's context length"
    if model.sliding_window and model.sliding_window < limit:
        # Within one window, sliding attention is full attention.
        limit, cause = model.sliding_window, "the model's sliding window"
        if not config.max_model_len:
            log.warning("max_model_len is capped at %d, %s", limit, cause)
    if config.max_model_len and config.max_model_len > limit:
        checks.refuse("max_model_len", f"at most {limit}, {cause}", config.max_model_len)
    return config.max_model_len or limit


def working_memory(config: EngineConfig) -> int:
    return WORKING_MEMORY * max((config.max_num_batched_tokens or 0) // MOST_TOKENS, 1)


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
        room, one = (free - working_memory(config)) // block_bytes, -(-longest // config.block_size)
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
