"""Training with the rollout's own logprobs. It needs `samebits[torch]`."""

from .policy import Policy

__all__ = ["Policy"]
