"""Sizes and durations as people write them."""

import re

from . import checks

UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
NUMBER = r"(\d{1,15}(?:\.\d+)?) ?"


def seconds_in(name: str, text: str) -> float:
    """The seconds in a duration such as 90, 90s, 10m or 1.5h."""
    if not (match := re.fullmatch(NUMBER + "(?:(s)(?:ec)?|(m)(?:in)?|([hdw]))?", text.lower())):
        checks.refuse(name, "a duration such as 90s, 10m or 2h", text)
    return float(match[1]) * UNIT_SECONDS[match[2] or match[3] or match[4] or "s"]


def bytes_in(name: str, text: str) -> int:
    """The bytes in a size of memory such as 8G, 8GB, 8GiB or 512M. A G is always 2^30."""
    if not (match := re.fullmatch(NUMBER + "(?:([kmgt])i?)?b?", text.lower())):
        checks.refuse(name, "a size such as 8G or 512M", text)
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
