"""TRL's GRPO, with samebits for rollouts and logprobs. It needs `samebits[trl]`."""

from .trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
