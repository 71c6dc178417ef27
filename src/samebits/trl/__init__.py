"""TRL's online trainers, with samebits for rollouts and logprobs. They need the extra `trl`."""

from .distillation import DistillationTrainer
from .grpo import GRPOTrainer
from .rloo import RLOOTrainer

__all__ = ["DistillationTrainer", "GRPOTrainer", "RLOOTrainer"]
