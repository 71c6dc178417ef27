"""Training with the rollout's own logprobs. It needs the extra `torch`."""

from .policy import Policy

__all__ = ["Policy"]
