"""Sets up the drafter that `speculative_config` asks for."""

from ...config import SpeculativeConfig
from ...scheduling.cache.states import StateGroup
from ...util import checks
from ..runner import Runner
from .base import Drafter
from .model import ModelDrafter
from .ngram import NgramDrafter
from .shallow import SelfDrafter


def check_drafter(options: SpeculativeConfig, loops: int) -> None:
    """What can be refused before any weights are read."""
    if options.method == "self":
        if loops == 1:
            raise ValueError('the method "self" needs a looped model with at least two loops')
        checks.integer("draft_loops", options.draft_loops or 1, 1, loops - 1)


def create_drafter(
    options: SpeculativeConfig,
    target: Runner,
    draft: Runner | None,
    draft_states: StateGroup | None,
) -> Drafter:
    """`draft` runs the draft model, if the method has one."""
    if options.method == "ngram":
        shortest = options.prompt_lookup_min or min(2, options.prompt_lookup_max or 2)
        return NgramDrafter(shortest, options.prompt_lookup_max or max(16, shortest))
    if options.method == "self":
        return SelfDrafter(target, options.draft_loops or target.loops // 2)
    assert draft
    return ModelDrafter(draft, target, draft_states, options)
