"""Start-up: checks the options against the model, loads it, and sizes the cache."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from ..backends.base import Backend
from ..checkpoints.base import Checkpoint
from ..checkpoints.generation import banned_tokens, sampling_defaults
from ..config import EngineConfig
from ..execution.drafting.base import Drafter
from ..execution.encoder import ImageEncoder
from ..execution.model_trace import ModelTrace
from ..execution.runner import Runner
from ..execution.storage.directory import Directory
from ..layers.model import Model
from ..scheduling.cache.tables import BlockTables
from .adapters import Adapters
from .cache_size import size_cache, state_group
from .checked import ModelInfo
from .devices import create_backend
from .fingerprint import take_cache_identity, take_fingerprint, take_input_identity
from .intake import Intake
from .opening import end_tokens, longest_sequence, open_model
from .pooling.info import settle_pooling
from .processor import Processor
from .speculation import Speculation
from .weights import LiveWeights

log = logging.getLogger(__name__)

ENCODER_BUDGET = 512  # more rows gain nothing, and their activations leave the CPU's cache


@dataclass(frozen=True, kw_only=True)
class Loaded:
    config: EngineConfig  # with max_model_len and num_blocks settled
    tables: BlockTables
    intake: Intake
    weights: LiveWeights
    adapters: Adapters
    runner: Runner
    draft_runner: Runner | None
    drafter: Drafter | None
    encoder: ImageEncoder | None
    directory: Directory | None


def load(checkpoint: Checkpoint, config: EngineConfig, backend: Backend | None = None) -> Loaded:
    """All that can be refused is refused before any weights are read."""
    processor = Processor(checkpoint, config)
    backend = backend or create_backend(config)
    target = open_model(checkpoint, backend, config, sees=processor.tiler is not None)
    if target.dry_model.overflows_float16:
        backend.avoid_float16()
    generation_config = checkpoint.generation_config if target.dry_model.unembedding else {}
    defaults = sampling_defaults(generation_config)
    banned = banned_tokens(generation_config, target.dry_model.embedding.spec.outputs)
    longest = longest_sequence(checkpoint, target.dry_model, config)
    config = _settle_loops(target.dry_model, config)
    if not target.dry_model.causal:
        config = _settle_for_encoder(config, longest)
    directory = (
        Directory(path, config.kv_cache_dir_bytes) if (path := config.kv_cache_dir) else None
    )
    pooling = settle_pooling(checkpoint, target.dry_model, config)
    trace = ModelTrace(target.dry_model, config)
    speculation = Speculation(target, trace, processor.tokenizer, backend, config)
    block_bytes = trace.block_bytes(backend) + Counter({None: speculation.block_bytes})
    slot_bytes = trace.state_bytes + speculation.state_bytes

    model, ledger = target.load(config.load_format)
    speculation.load(ledger)
    size = size_cache(config, block_bytes, slot_bytes, longest, backend)
    num_blocks, num_slots, longest, capacity = size
    config = replace(
        config,
        max_model_len=longest,
        num_blocks=next(iter(num_blocks.values())),
        kv_cache_memory_bytes=None,
        long_prefill_token_threshold=min(config.long_prefill_token_threshold, longest),
    )
    runner = Runner(model, backend, config, num_blocks, num_slots)
    drafter, draft_runner, draft_states = speculation.start(runner, num_blocks, num_slots)
    states = state_group(runner, num_slots)
    tables = BlockTables(num_blocks, config.block_size, config.longest_chunk, states, draft_states)

    fingerprint_of = partial(take_fingerprint, checkpoint, processor, runner)
    cache_identity_of = partial(take_cache_identity, checkpoint, processor, runner)
    weights = LiveWeights(target, ledger, backend, fingerprint_of, cache_identity_of)
    adapters = Adapters(ledger, backend, config)
    info = ModelInfo(
        base_fingerprint=weights.fingerprint(),
        input_identity=take_input_identity(processor),
        vocab=runner.vocab,
        max_model_len=longest,
        capacity=capacity,
        num_loops=runner.loops,
        has_exit_gate=model.exit_gate is not None,
        eos_ids=end_tokens(checkpoint, processor.tokenizer, model),
        generates=model.unembedding is not None,
        pooling=pooling,
        defaults=defaults,
        banned=banned,
    )
    encoder = None
    if model.tower and processor.tiler:
        encoder = ImageEncoder(
            model.tower, processor.tiler, backend, config.encoder_cache_size, adapters.by_digest
        )
    intake = Intake(info, processor, config)
    return Loaded(
        config=config,
        tables=tables,
        intake=intake,
        weights=weights,
        adapters=adapters,
        runner=runner,
        draft_runner=draft_runner,
        drafter=drafter,
        encoder=encoder,
        directory=directory,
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


def _settle_for_encoder(config: EngineConfig, longest: int) -> EngineConfig:
    """Each row sees all the others, so an input runs whole, and shares nothing."""
    budget = config.max_num_batched_tokens
    if config.long_prefill_token_threshold or (budget or longest) < longest:
        log.warning("An encoder's input runs whole, so a step may have %d tokens", longest)
    return replace(
        config,
        enable_chunked_prefill=False,
        enable_prefix_caching=False,
        kv_cache_dir=None,
        long_prefill_token_threshold=0,
        target_step_ms=None,
        max_num_batched_tokens=max(budget or ENCODER_BUDGET, longest, config.max_num_seqs or 0),
        kv_cache_dtype="float32",  # it has only the layer that is under way
    )
