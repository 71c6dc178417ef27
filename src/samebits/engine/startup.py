"""Start-up: checks the options against the model, loads it, and sizes the cache."""

import logging
from dataclasses import dataclass, replace
from functools import partial

from ..backends.base import Backend
from ..checkpoints.base import Checkpoint
from ..checkpoints.generation import sampling_defaults
from ..checkpoints.loader import Loader
from ..checkpoints.multimodal import text_config
from ..checkpoints.opening import open_files
from ..checkpoints.pooling import read_modules
from ..checkpoints.settings import Settings
from ..config import EngineConfig
from ..execution.drafting.base import Drafter
from ..execution.drafting.loader import check_drafter, create_drafter
from ..execution.drafting.model import ModelDrafter
from ..execution.drafting.quantized import QuantizedDrafter
from ..execution.encoder import ImageEncoder
from ..execution.model_trace import ModelTrace
from ..execution.runner import Runner
from ..execution.storage.directory import Directory
from ..layers.model import Model
from ..models.assembly import Assembly
from ..scheduling.cache.states import StateGroup
from ..scheduling.cache.tables import BlockTables
from ..text.tokenizer import Tokenizer
from ..util import checks
from .adapters import Adapters
from .cache_size import size_cache
from .checked import ModelInfo
from .devices import create_backend
from .fingerprint import take_cache_identity, take_fingerprint
from .intake import Intake
from .pooling.info import settle_pooling
from .processor import Processor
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


def load(checkpoint: Checkpoint, config: EngineConfig) -> Loaded:
    """All that can be refused is refused before any weights are read."""
    processor = Processor(checkpoint, config)
    defaults = sampling_defaults(checkpoint.generation_config)
    backend = create_backend(config)
    target = open_model(checkpoint, backend, config, sees=processor.tiler is not None)
    longest = longest_sequence(checkpoint, target.dry_model, config)
    config = _settle_loops(target.dry_model, config)
    if not target.dry_model.causal:
        config = _settle_for_encoder(config, longest)
    directory = (
        Directory(path, config.kv_cache_dir_bytes) if (path := config.kv_cache_dir) else None
    )
    pooling = settle_pooling(checkpoint, target.dry_model, config)
    trace = ModelTrace(target.dry_model, config)
    block_bytes, slot_bytes = trace.block_bytes(backend), trace.state_bytes

    speculation, draft = config.speculation, None
    if speculation and not target.dry_model.unembedding and not config.speculative_config:
        speculation = None
    if speculation and not target.dry_model.unembedding:
        raise ValueError("speculative_config needs a model that generates, and this one only pools")
    if speculation:
        check_drafter(speculation, trace.loops)
    if speculation and speculation.model:
        draft = _open_draft_model(speculation.model, processor.tokenizer, backend, config)
        # It computes positions long after the target, so it keeps them all, windows or not.
        draft_trace = ModelTrace(draft.dry_model, _for_draft(config))
        block_bytes[None] += draft_trace.block_bytes(backend).total()
        slot_bytes += draft_trace.state_bytes

    model, ledger = target.load(config.load_format)
    draft_model = draft.load(config.load_format)[0] if draft else None
    is_copied = speculation and speculation.method == "quantized"
    copied = target.quantized_copy(ledger) if is_copied else None
    num_blocks, num_slots, longest = size_cache(config, block_bytes, slot_bytes, longest, backend)
    config = replace(
        config,
        max_model_len=longest,
        num_blocks=next(iter(num_blocks.values())),
        kv_cache_memory_bytes=None,
        long_prefill_token_threshold=min(config.long_prefill_token_threshold, longest),
    )
    runner, draft_runner = Runner(model, backend, config, num_blocks, num_slots), None
    if draft_model:
        draft_blocks = dict.fromkeys(draft_trace.windows, num_blocks[None])
        draft_runner = Runner(draft_model, backend, _for_draft(config), draft_blocks, num_slots)
    states, draft_states = (_state_group(x, num_slots) for x in (runner, draft_runner))
    tables = BlockTables(num_blocks, config.block_size, config.longest_chunk, states, draft_states)

    fingerprint_of = partial(take_fingerprint, checkpoint, processor, runner)
    cache_identity_of = partial(take_cache_identity, checkpoint, processor, runner)
    weights = LiveWeights(target, ledger, backend, fingerprint_of, cache_identity_of)
    adapters = Adapters(ledger, backend, config)
    info = ModelInfo(
        base_fingerprint=weights.fingerprint(),
        vocab=runner.vocab,
        max_model_len=longest,
        num_loops=runner.loops,
        has_exit_gate=model.exit_gate is not None,
        eos_ids=_eos_ids(checkpoint, processor.tokenizer, model),
        generates=model.unembedding is not None,
        pooling=pooling,
        defaults=defaults,
    )
    drafter: Drafter | None = None
    if copied:
        drafter = QuantizedDrafter(runner.with_model(copied[0]), size=copied[1])
    if speculation and draft_runner:
        drafter = ModelDrafter(draft_runner, runner, draft_states, speculation)
    if speculation:
        drafter = create_drafter(speculation, runner, drafter)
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


def open_model(
    checkpoint: Checkpoint, backend: Backend, config: EngineConfig, sees: bool = False
) -> Loader[Model]:
    """Reads config.json and no weights."""
    assembly = Assembly.of(Settings(checkpoint.config), config, sees)
    return Loader(checkpoint, assembly, backend, config.quantization, config.dtype, not sees)


def _open_draft_model(
    name: str, tokenizer: Tokenizer, backend: Backend, config: EngineConfig
) -> Loader[Model]:
    checkpoint = open_files(name, download_dir=config.download_dir)
    own = Tokenizer(checkpoint)
    borrows = config.tokenizer and not own.present
    if not borrows and own.vocabulary() != tokenizer.vocabulary():
        raise ValueError(
            f"the draft model {name} has another tokenizer than the target, so its token ids mean "
            "other text"
        )
    loader = open_model(checkpoint, backend, _for_draft(config))
    if not loader.dry_model.unembedding:
        raise ValueError(f"the draft model {name} has no head to generate with")
    return loader


def _state_group(runner: Runner | None, num_slots: int) -> StateGroup | None:
    if not runner or not runner.trace.state_size:
        return None
    trace, block_size = runner.trace, runner.config.block_size
    state_tokens = block_size * trace.state_bytes / trace.block_bytes(runner.backend).total()
    return StateGroup(num_slots, block_size, state_tokens)


def _for_draft(config: EngineConfig) -> EngineConfig:
    return replace(config, num_loops=None)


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


def longest_sequence(checkpoint: Checkpoint, model: Model, config: EngineConfig) -> int:
    if config.max_model_len and config.max_model_len > model.max_len:
        limit = f"at most {model.max_len}, the model's context length"
        checks.refuse("max_model_len", limit, config.max_model_len)
    trained = None if model.unembedding else read_modules(checkpoint).max_length
    return config.max_model_len or min(trained or model.max_len, model.max_len)


def _eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, model: Model) -> frozenset[int]:
    """Every end token that any file declares."""
    found = tokenizer.ids_of(tokenizer.named.get("eos_token", ""), *model.extra_eos)
    for config in (checkpoint.config, text_config(checkpoint.config), checkpoint.generation_config):
        if (declared := config.get("eos_token_id")) is not None:
            listed = declared if isinstance(declared, list) else [declared]
            found.update(checks.token_ids("eos_token_id", listed))
    return frozenset(found)
