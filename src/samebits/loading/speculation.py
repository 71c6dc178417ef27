"""Sets up the drafter that the options ask for, in the stages of a start-up."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..backends.base import Backend
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.opening import open_checkpoint
from ..config import EngineConfig, SpeculativeConfig
from ..execution.drafting.base import Drafter, FirstOf
from ..execution.drafting.forced import ForcedDrafter
from ..execution.drafting.model import ModelDrafter
from ..execution.drafting.ngram import LONGEST_MATCH, NgramDrafter, PredictionDrafter
from ..execution.drafting.quantized import QuantizedDrafter
from ..execution.drafting.shallow import SelfDrafter
from ..execution.model_trace import ModelTrace
from ..execution.runner import Runner
from ..layers.model import Model
from ..scheduling.cache.kinds import Window
from ..scheduling.cache.states import StateGroup
from ..text.tokenizer import Tokenizer
from ..util import checks
from ..weights.ledger import Ledger
from ..weights.loader import Loader
from .cache_size import state_group
from .model import open_model

SURE_MATCH = 8  # an n-gram match this long is as good as a quantised draft, and free


class Drafting(NamedTuple):
    drafter: Drafter | None = None
    states: StateGroup | None = None


class Speculation:
    def __init__(
        self,
        target: Loader[Model],
        trace: ModelTrace,
        tokenizer: Tokenizer,
        backend: Backend,
        config: EngineConfig,
    ) -> None:
        """Check the speculation options, and open any draft model, before any weights are read."""
        self._options, self._target, self._config = config.speculation, target, config
        self._draft: Loader[Model] | None = None
        self.block_bytes = self.state_bytes = 0  # what a draft model adds to the target's sizes
        if not target.dry_model.unembedding:
            if self._options and config.speculative_config:
                raise ValueError(
                    "speculative_config needs a model that generates, and this one only pools"
                )
            self._options = None
        if self._options and self._options.method == "self":
            if trace.loops == 1:
                raise ValueError('the method "self" needs a looped model with at least two loops')
            checks.integer("draft_loops", self._options.draft_loops or 1, 1, trace.loops - 1)
        if self._options and self._options.model:
            self._draft = _open_draft_model(self._options.model, tokenizer, backend, config)
            # A draft model computes positions long after the target does, so it keeps all of them,
            # even under a window.
            draft_trace = ModelTrace(self._draft.dry_model, _for_draft(config))
            self.block_bytes, self.state_bytes = (
                draft_trace.block_bytes(backend).total(),
                draft_trace.state_bytes,
            )
            self._windows = draft_trace.windows

    @property
    def weight_bytes(self) -> int:
        """The size of the drafter's own weights."""
        if self._options and self._options.method == "quantized":
            return self._target.bytes_under("int4")
        return self._draft.bytes if self._draft else 0

    def load(self, target: Ledger) -> None:
        """Load the drafter's weights.

        Call this before sizing the cache, which gets the remaining memory.
        """
        if self._draft:
            self._model, _ = self._draft.load(self._config.load_format)
        elif self._options and self._options.method == "quantized":
            self._model, self._size = self._target.quantized_copy(target)

    def start(self, target: Runner, num_blocks: Mapping[Window, int], num_slots: int) -> Drafting:
        """Build the drafter. A request's prediction is always the first source of drafts."""
        if not (options := self._options):
            return Drafting()
        if not self._draft:
            return Drafting(FirstOf([PredictionDrafter(), *self._drafters(options, target)]))
        blocks = dict.fromkeys(self._windows, num_blocks[None])
        runner = Runner(self._model, target.backend, _for_draft(target.config), blocks, num_slots)
        states = state_group(runner, num_slots)
        drafter = ModelDrafter(runner, target, states, options)
        return Drafting(FirstOf([PredictionDrafter(), drafter]), states)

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


def _open_draft_model(
    name: str, tokenizer: Tokenizer, backend: Backend, config: EngineConfig
) -> Loader[Model]:
    checkpoint = open_checkpoint(name, download_dir=config.download_dir)
    if not _shares_tokens(checkpoint, tokenizer, tokenizer_given=bool(config.tokenizer)):
        raise ValueError(
            f"the draft model {name} has another tokenizer than the target, so its token ids mean "
            "other text"
        )
    loader = open_model(checkpoint, backend, _for_draft(config))
    if not loader.dry_model.unembedding:
        raise ValueError(f"the draft model {name} has no head to generate with")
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
