"""Helpers for lists and strings."""

from collections import abc


def count_agreeing(a: abc.Sequence[object], b: abc.Sequence[object]) -> int:
    """The length of the longest common prefix."""
    shorter = min(len(a), len(b))
    return next((i for i in range(shorter) if a[i] != b[i]), shorter)
