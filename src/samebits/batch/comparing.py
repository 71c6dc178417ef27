"""Compares a stored reply with the one that its request gives now."""

from typing import Any

from .stored import StoredResult

Path = list[str | int]

VARYING = ("id", "created", "created_at")  # at the top of a reply; only their presence counts
# Fields that release 0.1.0 wrote differently: its call ids were random, and its offsets had errors.
UNSTABLE_IN_FIRST_RELEASE = ("id", "text_offset")
MISSING = object()


def first_difference(stored: StoredResult, body: dict[str, Any]) -> Path | None:
    """The path to the first field that differs. The fingerprint is left to the caller."""

    def compare(old: Any, new: Any) -> Path | None:
        keys: list[Any]
        if isinstance(old, dict) and isinstance(new, dict):
            keys = [key for key in old | new if not is_excused(key, old)]
            old, new = ({key: x.get(key, MISSING) for key in keys} for x in (old, new))
        elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            keys = list(range(len(old)))
        else:  # tools rewrite 1.0 as 1, but true is not a number
            return None if old == new and isinstance(old, bool) == isinstance(new, bool) else []
        for key in keys:
            if (path := compare(old[key], new[key])) is not None:
                return [key, *path]
        return None

    def is_excused(key: str, old: dict[str, Any]) -> bool:
        if not stored.has_seeds_as_keys or (key == "noise_key" and key in old):
            return False
        if key == "id" and "status" in old:  # a Responses item, whose id covered only the prompt
            return True
        is_first_release = stored.numerics == 1
        return key == "noise_key" or (
            is_first_release and (key not in old or key in UNSTABLE_IN_FIRST_RELEASE)
        )

    return compare(_without_what_varies(stored.body), _without_what_varies(body))


def _without_what_varies(body: dict[str, Any]) -> dict[str, Any]:
    steady = body | {key: None for key in (*VARYING, "system_fingerprint") if key in body}
    if isinstance(usage := body.get("usage"), dict):
        steady["usage"] = _as_if_uncached(usage)
    return steady


def _as_if_uncached(usage: dict[str, Any]) -> dict[str, Any]:
    """Usage with its cached tokens counted as uncached, since they follow the schedule.

    An impossible count is left as it is.
    """
    usage = dict(usage)
    for name in ("prompt_tokens", "input_tokens"):
        details, total = usage.get(f"{name}_details"), usage.get(name)
        if isinstance(details, dict) and _are_counts(details.get("cached_tokens"), total):
            usage[f"{name}_details"] = details | {
                "cached_tokens": max(details["cached_tokens"] - usage[name], 0)
            }
    if _are_counts(cached := usage.get("cache_read_input_tokens"), usage.get("input_tokens")):
        usage |= {"input_tokens": usage["input_tokens"] + cached, "cache_read_input_tokens": 0}
    return usage


def _are_counts(*values: Any) -> bool:
    return all(type(x) is int and x >= 0 for x in values)
