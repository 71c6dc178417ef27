"""Argument checks whose errors name the argument, what it must be, and what it was."""

import math
import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import Any, NoReturn


def refuse(name: str, expected: str, value: Any) -> NoReturn:
    raise ValueError(f"{name} must be {expected}, got {reprlib.repr(value)}")


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        refuse(name, "an integer" + _range(low, high), value)
    return int(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e308:
        refuse(name, "a finite number greater than 0", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)
    return value


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        refuse(name, "one of " + ", ".join(map(repr, choices)), value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a lone surrogate at character {error.start}") from None
    return value


def is_list_like(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def items(name: str, value: Any) -> list[Any]:
    if not is_list_like(value):
        refuse(name, "a list", value)
    return list(value)


def token_ids(name: str, value: Any, vocab: float = 2**31) -> list[int]:
    tokens = items(name, value)
    if all(type(token) is int and 0 <= token < vocab for token in tokens):
        return tokens
    return [integer(f"each token id in {name}", token, 0, vocab - 1) for token in tokens]


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
