"""Sets up the drafters that `speculative_config` asks for."""

from ...config import SpeculativeConfig
from ...util import checks
from ..runner import Runner
from .base import Drafter, FirstOf
from .forced import ForcedDrafter
from .ngram import LONGEST_MATCH, NgramDrafter, PredictionDrafter
from .shallow import SelfDrafter

SURE_MATCH = 8


def check_drafter(options: SpeculativeConfig, loops: int) -> None:
    """What can be refused before any weights are read."""
    if options.method == "self":
        if loops == 1:
            raise ValueError('the method "self" needs a looped model with at least two loops')
        checks.integer("draft_loops", options.draft_loops or 1, 1, loops - 1)


def create_drafter(options: SpeculativeConfig, target: Runner, own: Drafter | None) -> FirstOf:
    """`own` is that of a method that has weights of its own. A request's prediction comes first."""
    if own and options.method == "quantized":  # a long match is as good, and costs nothing
        return FirstOf([PredictionDrafter(), NgramDrafter(SURE_MATCH, LONGEST_MATCH), own])
    if own:
        return FirstOf([PredictionDrafter(), own])
    if options.method == "prediction":
        return FirstOf([PredictionDrafter()])
    if options.method == "self":
        loops = options.draft_loops or target.loops // 2
        return FirstOf([PredictionDrafter(), SelfDrafter(target, loops)])
    shortest = options.prompt_lookup_min or min(2, options.prompt_lookup_max or 2)
    longest = options.prompt_lookup_max or max(LONGEST_MATCH, shortest)
    return FirstOf([PredictionDrafter(), ForcedDrafter(), NgramDrafter(shortest, longest)])
