"""Rollouts as lines of a file, so that `samebits audit --rollouts` can confirm them later."""

from .lines import rollout_lines

__all__ = ["rollout_lines"]
