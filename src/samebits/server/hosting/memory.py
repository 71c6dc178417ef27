"""Divides memory among models, and chooses which of them make room for another."""

from collections import abc
from typing import TypeVar

from ...loading.survey import Footprint

T = TypeVar("T")


def cache_shares(footprints: abc.Sequence[Footprint], budget: int) -> list[int]:
    """Each model's cache, in bytes. No share depends on which models are loaded.

    If all models fit together, those that can use more divide the rest equally. Otherwise a cache
    takes at most half of the rest, and no more than one full-length sequence needs.
    """
    usual = [min(x.usual_cache, budget - x.fixed) for x in footprints]
    pairs = list(zip(footprints, usual, strict=True))
    if (spare := budget - sum(x.fixed + cache for x, cache in pairs)) >= 0:
        growing = sum(x.grows for x in footprints)
        return [cache + (spare // growing if x.grows else 0) for x, cache in pairs]
    return [min(x.full_cache, cache + (budget - x.fixed - cache) // 2) for x, cache in pairs]


def choose_victims(sizes: abc.Mapping[T, int], lacking: int) -> list[T] | None:
    """The earliest candidates that free so many bytes, less any that can then stay after all.

    None if even all of them are not enough.
    """
    victims: list[T] = []
    for candidate, size in sizes.items():
        if lacking > 0:
            victims.append(candidate)
            lacking -= size
    if lacking > 0:
        return None
    for victim in victims[::-1]:
        if lacking + sizes[victim] <= 0:
            victims.remove(victim)
            lacking += sizes[victim]
    return victims
