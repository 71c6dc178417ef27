"""Sets up the drafter that the options ask for, in the stages of a start-up."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.opening import open_checkpoint
from ..config import EngineConfig, SpeculativeConfig
from ..execution.drafting.base import Drafter, FirstOf
from ..execution.drafting.forced import ForcedDrafter
from ..execution.drafting.head import HeadDrafter
from ..execution.drafting.head_cache import HeadCache
from ..execution.drafting.model import ModelDrafter
from ..execution.drafting.ngram import LONGEST_MATCH, NgramDrafter, PredictionDrafter
from ..execution.drafting.quantized import QuantizedDrafter
from ..execution.drafting.shallow import SelfDrafter
from ..execution.executor import Executor
from ..execution.model_trace import ModelTrace
from ..execution.runner import Runner
from ..layers.draft_head import DraftHead
from ..layers.model import Model
from ..models.eagle3 import is_eagle3
from ..scheduling.cache.kinds import Window
from ..scheduling.cache.states import StateGroup
from ..text.tokenizer import Tokenizer
from ..util import checks
from ..weights.ledger import Ledger
from ..weights.loader import Loader
from .cache_size import state_group
from .heads import Eagle3Loader, HeadLoader, MtpLoader, may_have_mtp
from .model import open_model

SURE_MATCH = 8  # an n-gram match this long is as good as a computed draft, and free


class Drafting(NamedTuple):
    drafter: Drafter | None = None
    states: StateGroup | None = None  # a draft model's
    head: DraftHead | None = None
    head_cache: HeadCache | None = None

    def watch(self, executor: Executor) -> None:
        if self.head and self.head_cache:
            executor.watch(self.head.taps, self.head_cache.observe)


class Speculation:
    def __init__(
        self, target: Loader[Model], trace: ModelTrace, tokenizer: Tokenizer, config: EngineConfig
    ) -> None:
        """Check the speculation options, and open any draft model, before any weights are read."""
        self._options, self._target, self._config = config.speculation, target, config
        self._draft: Loader[Model] | None = None
        self._head_loader: HeadLoader | None = None
        self._head: tuple[DraftHead, str] | None = None
        self._has_full_attention = None in trace.windows
        self.block_bytes = self.state_bytes = 0  # what a drafter adds to the target's sizes
        if not target.dry_model.unembedding:
            if self._options and config.speculative_config:
                raise ValueError(
                    "speculative_config needs a model that generates, and this one only pools"
                )
            self._options = None
        if not (options := self._options):
            return
        if options.method == "self":
            if trace.loops == 1:
                raise ValueError('the method "self" needs a looped model with at least two loops')
            checks.integer("draft_loops", options.draft_loops or 1, 1, trace.loops - 1)
        elif options.method == "mtp":
            self._head_loader = MtpLoader(target, config, is_optional=False)
        elif options.model:
            checkpoint = open_checkpoint(options.model, download_dir=config.download_dir)
            if _is_head(options, checkpoint):
                self._head_loader = Eagle3Loader(checkpoint, target, _for_draft(config))
            else:
                self._draft = _open_draft_model(checkpoint, tokenizer, target, config)
                self._measure(self._draft.dry_model)
        elif not config.speculative_config and may_have_mtp(target.dry_model):
            self._head_loader = MtpLoader(target, config, is_optional=True)
        if self._head_loader and self._head_loader.bytes:
            self._measure_head(self._head_loader.dry_head, target.dry_model)

    @property
    def weight_bytes(self) -> int:
        """The size of the drafter's own weights."""
        if self._options and self._options.method == "quantized":
            return self._target.bytes_under("int4")
        loader = self._draft or self._head_loader
        return loader.bytes if loader else 0

    def load(self, target: Model, ledger: Ledger) -> None:
        """Load the drafter's weights.

        Call this before sizing the cache, which gets the remaining memory.
        """
        if self._draft:
            self._model, _ = self._draft.load(self._config.load_format)
        elif self._head_loader:
            self._head, self.block_bytes = self._head_loader.load(ledger), 0
            if self._head:
                self._measure_head(self._head[0], target)
        elif self._options and self._options.method == "quantized":
            self._model, self._size = self._target.quantized_copy(ledger)

    def start(self, target: Runner, num_blocks: Mapping[Window, int], num_slots: int) -> Drafting:
        """Build the drafter. A request's prediction is always the first source of drafts."""
        if not (options := self._options):
            return Drafting()
        if not (self._draft or self._head):
            return Drafting(FirstOf([PredictionDrafter(), *self._drafters(options, target)]))
        model = self._head[0] if self._head else self._model
        blocks = dict.fromkeys(self._windows, num_blocks[None])
        runner = Runner(model, target.backend, _for_draft(target.config), blocks, num_slots)
        if self._head:
            head, identity = self._head
            cache = HeadCache(head, runner, num_blocks[None], identity)
            free = [PredictionDrafter(), ForcedDrafter(), NgramDrafter(SURE_MATCH, LONGEST_MATCH)]
            return Drafting(FirstOf([*free, HeadDrafter(head, cache, target)]), None, head, cache)
        states = state_group(runner, num_slots)
        drafter = ModelDrafter(runner, target, states, options)
        return Drafting(FirstOf([PredictionDrafter(), drafter]), states)

    def _measure(self, model: Model) -> None:
        """Note the size of a drafter's cache, which keeps every position even under a window."""
        trace = ModelTrace(model, _for_draft(self._config))
        self.block_bytes = trace.block_bytes(self._target.backend).total()
        self.state_bytes, self._windows = trace.state_bytes, trace.windows

    def _measure_head(self, head: DraftHead, target: Model) -> None:
        head.attach(target)
        self._measure(head)
        self.block_bytes += 4 * head.width
        # That option can lower max_model_len, which is in the fingerprint. So a head comes on top.
        if self._config.kv_cache_memory_bytes and self._has_full_attention:
            self.block_bytes = 0

    def _drafters(self, options: SpeculativeConfig, target: Runner) -> list[Drafter]:
        match options.method:
            case "quantized":
                copy = QuantizedDrafter(target.with_model(self._model), self._size)
                return [NgramDrafter(SURE_MATCH, LONGEST_MATCH), copy]
            case "self":
                return [SelfDrafter(target, options.draft_loops or target.loops // 2)]
            case "ngram":
                shortest = options.prompt_lookup_min or min(2, options.prompt_lookup_max or 2)
                longest = options.prompt_lookup_max or max(LONGEST_MATCH, shortest)
                return [ForcedDrafter(), NgramDrafter(shortest, longest)]
        return []


def for_prefill_only(config: EngineConfig) -> EngineConfig:
    """The options of an engine that never decodes. A head stays, to fill its part of a snapshot."""
    if not (given := config.speculative_config) or given.method == "mtp":
        return config
    if given.model and _is_head(given, open_checkpoint(given.model, None, config.download_dir)):
        return config
    return replace(config, speculative_config=SpeculativeConfig(method="none"))


def _is_head(options: SpeculativeConfig, checkpoint: Checkpoint) -> bool:
    return options.method == "eagle3" or is_eagle3(checkpoint.config)


def _open_draft_model(
    checkpoint: Checkpoint, tokenizer: Tokenizer, target: Loader[Model], config: EngineConfig
) -> Loader[Model]:
    if not _shares_tokens(checkpoint, tokenizer, tokenizer_given=bool(config.tokenizer)):
        raise ValueError(
            f"the draft model {checkpoint.name} has another tokenizer than the target, so its "
            "token ids mean other text"
        )
    loader = open_model(checkpoint, target.backend, _for_draft(config))
    if not loader.dry_model.unembedding:
        raise ValueError(f"the draft model {checkpoint.name} has no head to generate with")
    return loader


def _shares_tokens(draft: Checkpoint, tokenizer: Tokenizer, tokenizer_given: bool) -> bool:
    """Whether a draft model has the target's vocabulary.

    If the `tokenizer` option is given, a draft model with a missing or unreadable tokenizer passes.
    """
    try:
        draft_tokenizer = Tokenizer(draft.files)
    except ValueError:
        if tokenizer_given:
            return True
        raise
    return (
        tokenizer_given and not draft_tokenizer.present
    ) or draft_tokenizer.vocabulary() == tokenizer.vocabulary()


def _for_draft(config: EngineConfig) -> EngineConfig:
    return replace(config, num_loops=None)
