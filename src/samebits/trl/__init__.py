"""TRL's online trainers, with samebits for rollouts and logprobs. They need `samebits[trl]`."""

from .distillation import DistillationTrainer
from .grpo import GRPOTrainer
from .rloo import RLOOTrainer

__all__ = ["DistillationTrainer", "GRPOTrainer", "RLOOTrainer"]
