"""Checks a dataclass against its annotations. pydantic is imported only once there is one to
check, which keeps it out of `--help`.
"""

import dataclasses
import functools
import json
import os
import reprlib
from numbers import Integral, Real
from typing import Annotated, Any, TypeAlias

from annotated_types import Ge, Interval

from . import checks

Count: TypeAlias = Annotated[int, Ge(0)]
PositiveInt: TypeAlias = Annotated[int, Ge(1)]
Share: TypeAlias = Annotated[float, Interval(ge=0, le=1)]
TokenId: TypeAlias = Annotated[int, Interval(ge=0, lt=2**31)]


def check_fields(record: Any) -> None:
    """Check a dataclass's fields, and replace each value with a plain copy that the caller's edits
    cannot reach.
    """
    kind: type = type(record)
    for name, validator in _validators(kind).items():
        try:
            vars(record)[name] = validator.validate_python(_plain(getattr(record, name)))
        except ValueError as error:
            raise ValueError(_explain(name, error)) from None


def take_fields(kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Remove a dataclass's fields from `given`, and parse those that are command-line text."""
    taken = {x.name: given.pop(x.name) for x in dataclasses.fields(kind) if x.name in given}
    return {
        name: from_text(kind, name, x) if isinstance(x, str) else x for name, x in taken.items()
    }


def from_text(kind: type, name: str, text: str) -> Any:
    """A field's value from command-line text, read as a string, as JSON, or as a list of one
    string.
    """
    for candidate in (text, decoded(text), [text]):
        if candidate is not None and _validators(kind)[name].validator.isinstance_python(candidate):
            return candidate
    return decoded(text)  # perhaps a mistake, which the field's own check will name


def decoded(value: Any) -> Any:
    """Command-line text parsed as JSON, or the text itself if it is not JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


@functools.cache
def _validators(kind: Any) -> dict[str, Any]:
    from pydantic import ConfigDict, TypeAdapter

    config = ConfigDict(strict=True, allow_inf_nan=False)
    annotations: dict[str, Any] = {x.name: x.type for x in dataclasses.fields(kind)}
    return {name: TypeAdapter(x, config=config) for name, x in annotations.items()}


def _plain(value: Any) -> Any:
    """The value with NumPy's numbers as Python's, and any iterable as a list."""
    if isinstance(value, dict):
        return {_scalar(key): _scalar(x) for key, x in value.items()}
    if checks.is_list_like(value):
        return list(map(_scalar, value))
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _explain(name: str, error: Any) -> str:
    problem = error.errors()[-1]  # of a union's alternatives, the last is the most general
    is_entry = any(isinstance(place, int) or place == "[key]" for place in problem["loc"])
    subject = f"each entry of {name}" if is_entry else name
    return f"{subject}: {problem['msg']}, got {reprlib.repr(problem['input'])}"
