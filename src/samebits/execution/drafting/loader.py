"""Sets up the drafter that `speculative_config` asks for."""

from dataclasses import replace

from ...backends.base import Backend
from ...checkpoints.base import Checkpoint
from ...config import EngineConfig
from ...models import Loader
from ...text.tokenizer import Tokenizer
from ...util import checks
from ..runner import Runner, cache_spec
from .base import Drafter
from .model import ModelDrafter
from .ngram import NgramDrafter
from .shallow import SelfDrafter


class DrafterLoader:
    """Constructing it checks the options, before any weights are read."""

    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer, target: Loader, backend: Backend
    ) -> None:
        self._options = options = config.speculative_config
        self._config, self._backend = replace(config, num_loops=None), backend
        self._loader = None
        loops = config.num_loops or target.outline.default_loops
        if options and options.method == "self":
            if loops == 1:
                raise ValueError('the method "self" needs a looped model with at least two loops')
            checks.integer("draft_loops", options.draft_loops or 1, 1, loops - 1)
        if options and options.model:
            checkpoint = Checkpoint(options.model)
            if Tokenizer(checkpoint).vocabulary() != tokenizer.vocabulary():
                raise ValueError(
                    f"the draft model {options.model} has another tokenizer than the target, so "
                    "its token ids mean other text"
                )
            self._loader = own = Loader(checkpoint, backend, config.quantization)
            self._cost = own.bytes * own.outline.default_loops / (target.bytes * loops)

    def load_weights(self) -> int:
        """Returns the bytes that the drafter adds to each cache block."""
        if not self._loader:
            return 0
        self._model, _ = self._loader.load(dummy=self._config.load_format == "dummy")
        return cache_spec(self._model, self._config, self._backend).block_bytes

    def drafter(self, target: Runner) -> Drafter | None:
        if not (options := self._options):
            return None
        if options.method == "ngram":
            shortest = options.prompt_lookup_min or min(2, options.prompt_lookup_max or 2)
            return NgramDrafter(shortest, options.prompt_lookup_max or max(16, shortest))
        if options.method == "self":
            return SelfDrafter(target, options.draft_loops or target.loops // 2)
        runner = Runner(self._model, self._backend, self._config, target.config.num_blocks or 0)
        return ModelDrafter(runner, target.model.sizes.vocab, self._cost, options.adaptive)
