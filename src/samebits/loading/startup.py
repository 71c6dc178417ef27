"""Start-up: loads a model, sizes the cache, and builds the parts of an engine."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from ..backends.base import Backend, Pipeline
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.config.generation import banned_tokens, sampling_defaults
from ..config import EngineConfig
from ..execution.encoder import ImageEncoder
from ..execution.executor import Executor
from ..execution.model_trace import ModelTrace
from ..execution.pipelined import PipelinedExecutor
from ..execution.runner import Runner
from ..grammars.service import Grammars
from ..intake.checked import ModelInfo
from ..intake.intake import Intake
from ..intake.processor import Processor
from ..layers.model import Model
from ..scheduling.cache.tables import BlockTables
from ..scheduling.planner import Planner
from ..scheduling.scheduler import Scheduler
from ..storage.directory import Directory
from ..storage.offload import Offload
from ..weights.ledger import Ledger
from ..weights.loader import Loader
from .adapters import Adapters
from .cache_size import CacheSize, size_cache, state_group
from .fingerprint import take_cache_identity, take_fingerprint, take_input_identity
from .live_weights import LiveWeights
from .model import end_tokens, resolve
from .pooling import resolve_pooling
from .speculation import Drafting, Speculation


@dataclass(frozen=True, kw_only=True)
class EngineParts:
    """The parts that hold weights, caches, threads or processes. Closing an engine drops them."""

    scheduler: Scheduler
    planner: Planner
    executor: Executor
    offload: Offload
    grammars: Grammars
    weights: LiveWeights
    adapters: Adapters

    def close(self) -> None:
        self.scheduler.roll_back()
        self.offload.close()
        self.grammars.close()
        self.executor.close()


@dataclass(frozen=True, kw_only=True)
class Loaded:
    config: EngineConfig  # with max_model_len and num_blocks resolved
    intake: Intake
    parts: EngineParts


def load(checkpoint: Checkpoint, config: EngineConfig, backend: Backend) -> Loaded:
    """Load a model. Whatever can be refused is refused before any weights are read."""
    processor, target, config, longest = resolve(checkpoint, config, backend)
    if target.dry_model.overflows_float16:
        backend.avoid_float16()
    generation_config = checkpoint.generation_config if target.dry_model.unembedding else {}
    defaults = sampling_defaults(generation_config)
    banned = banned_tokens(generation_config, target.dry_model.embedding.spec.outputs)
    directory = (
        Directory(path, config.kv_cache_dir_bytes) if (path := config.kv_cache_dir) else None
    )
    pooling = resolve_pooling(checkpoint, target.dry_model, config, longest)
    try:
        trace = ModelTrace(target.dry_model, config)
    except TypeError as error:
        raise ValueError(f"the sizes of {checkpoint.name} do not fit together: {error}") from error
    speculation = Speculation(target, trace, processor.tokenizer, config)

    model, ledger = _read_weights(target, trace, config)
    speculation.load(model, ledger)

    block_bytes = trace.block_bytes(backend) + Counter({None: speculation.block_bytes})
    slot_bytes = trace.state_bytes + speculation.state_bytes
    size = size_cache(config, block_bytes, slot_bytes, longest, backend)
    num_blocks, num_slots, longest, capacity = size
    config = replace(
        _limited_to(longest, config),
        num_blocks=next(iter(num_blocks.values())),
        kv_cache_memory_bytes=None,
    )
    runner = Runner(model, backend, config, num_blocks, num_slots)
    drafting = speculation.start(runner, num_blocks, num_slots)

    fingerprint_of = partial(take_fingerprint, checkpoint, processor, runner)
    cache_identity_of = partial(take_cache_identity, checkpoint, processor, runner)
    weights = LiveWeights(target, ledger, backend, fingerprint_of, cache_identity_of)
    adapters = Adapters(ledger, backend, config)
    fingerprint = weights.fingerprint()
    info = ModelInfo(
        base_fingerprint=fingerprint.value,
        fingerprint_parts=fingerprint.parts,
        input_identity=take_input_identity(processor),
        vocab=runner.vocab,
        parameters=sum(math.prod(kind.shape) for kind in ledger.kinds.values()),
        max_model_len=longest,
        capacity=capacity,
        num_loops=runner.loops,
        has_exit_gate=model.exit_gate is not None,
        eos_ids=end_tokens(checkpoint, processor.tokenizer, model),
        generates=model.unembedding is not None,
        pooling=pooling,
        traits=trace.traits,
        defaults=defaults,
        banned=banned,
    )
    intake = Intake(info, processor, config)
    parts = _build_parts(runner, size, drafting, weights, adapters, directory, processor, info)
    return Loaded(config=config, intake=intake, parts=parts)


def _read_weights(
    target: Loader[Model], trace: ModelTrace, config: EngineConfig
) -> tuple[Model, Ledger]:
    if config.ranks > 1:
        from .ranked import load_on_ranks

        return load_on_ranks(target, config)
    if target.backend.name == "cpu":
        from .residence import load_weights  # it imports Numba, which is slow

        return load_weights(target, trace, config)
    return target.load(config.load_format)


def _build_parts(
    runner: Runner,
    size: CacheSize,
    drafting: Drafting,
    weights: LiveWeights,
    adapters: Adapters,
    directory: Directory | None,
    processor: Processor,
    info: ModelInfo,
) -> EngineParts:
    """Build the scheduler, the executor and the cache's tiers around a loaded model."""
    model, backend, config, drafter = runner.model, runner.backend, runner.config, drafting.drafter
    states = state_group(runner, size.num_slots)
    tables = BlockTables(
        size.num_blocks, config.block_size, config.longest_chunk, states, drafting.states
    )
    encoder = None
    if model.tower and processor.tiler:
        encoder = ImageEncoder(
            model.tower, processor.tiler, backend, config.encoder_cache_size, adapters.by_digest
        )
    kind = PipelinedExecutor if isinstance(backend, Pipeline) else Executor
    executor = kind(runner, tables.scores, drafter, encoder)
    drafting.watch(executor)
    offload = Offload(
        runner.caches, drafting.head_cache, tables, executor.kept_scores, config, directory
    )
    offload.identify(info.base_fingerprint, weights.cache_identity())
    encoded_tiles = encoder.encoded if encoder else ()
    limits = _limited_to(size.capacity, config)
    scheduler = Scheduler(limits, tables, offload.snapshots, encoded_tiles)
    costs = runner.trace.relative_costs()
    return EngineParts(
        scheduler=scheduler,
        planner=Planner(scheduler, costs, executor.offer if drafter else None),
        executor=executor,
        offload=offload,
        grammars=Grammars(processor.tokenizer, info.vocab, info.eos_ids),
        weights=weights,
        adapters=adapters,
    )


def _limited_to(tokens: int, config: EngineConfig) -> EngineConfig:
    threshold = min(config.long_prefill_token_threshold, tokens)
    return replace(config, max_model_len=tokens, long_prefill_token_threshold=threshold)
