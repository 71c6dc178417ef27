"""Rewrites keywords that llguidance lacks in terms of keywords that it has."""

import math
import re
from typing import Any

ANY = r"[\s\S]"
FORMATS = {  # pydantic's
    **{
        f"uuid{version}": {
            "format": "uuid",
            "pattern": f"^.{{14}}{version}.{{4}}[89abAB]",
        }
        for version in range(1, 9)
    },
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
KEY_FORMATS = {
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": r"^\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)$",
}
# How some generators' look-ahead patterns begin, each with a schema that enforces the same.
OPENINGS = {
    r"^(?!^[-+.]*$)": {"pattern": r"[^-+.]"},  # pydantic's Decimal
    r"^(?!\.)(?!.*\.\.)": {"pattern": r"^([^.]+\.)*[^.]*$"},  # zod's email, host name and duration
    r"^(?=.{1,253}\.?$)": {"maxLength": 253},
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": {"format": "duration"},
}
APPLICATORS = {"allOf", "anyOf", "oneOf", "$ref", "contains", "patternProperties"}


def equivalent(keyword: str, schema: dict[str, Any]) -> Any:
    """A schema that stands in for this keyword of `schema`, or None."""
    value = schema[keyword]
    match keyword, value:
        case "format", str():
            return FORMATS.get(value)
        case "pattern", str():
            return _pattern(value)
        case "not", _ if value in (True, {}):
            return False
        case "unevaluatedProperties" | "unevaluatedItems", _ if value in (True, {}):
            return True
        case "unevaluatedProperties", _ if "additionalProperties" in schema:
            return True
        case "unevaluatedProperties", _ if not APPLICATORS & schema.keys():
            names = schema.get("properties", {})
            return _only(names, value) if isinstance(names, dict) else None
    return None


def _pattern(pattern: str) -> dict[str, Any]:
    for opening, meaning in OPENINGS.items():
        if pattern.startswith(opening):
            return {"allOf": [meaning, _pattern("^" + pattern.removeprefix(opening))]}
    return {"pattern": _from_javascript(pattern)}


def _from_javascript(pattern: str) -> str:
    """A JavaScript regex in llguidance's syntax.

    JavaScript lets any character be escaped, and has no nested classes.
    """

    def respell(found: re.Match[str]) -> str:
        text = found[0]
        if text == "[^]":
            return ANY
        if text.startswith("["):
            return "[" + re.sub(r"\\.|[\[&~]", respell_one, text[1:])
        return respell_one(found)

    def respell_one(found: re.Match[str]) -> str:
        plain = found[0][-1] in "<>" or not found[0].isascii()
        return found[0][-1] if plain else "\\" + found[0][-1]

    return re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]?", respell, pattern)


def keys_following(names: Any) -> Any:
    """A schema that stands in for `propertyNames: names`, or None."""
    if isinstance(names, bool):
        return names or _only(())
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    rules, pattern = names.keys() - {"type", "format"}, key_pattern(names)
    if pattern:
        return _matching(pattern) if rules <= {"pattern"} else None
    if not rules:
        return True
    if rules <= {"minLength", "maxLength"}:
        return _matching(f"^{ANY}{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
    values = [names["const"]] if rules == {"const"} else names.get("enum")
    if len(rules) == 1 and isinstance(values, list):
        return _only([x for x in values if isinstance(x, str)])
    return None


def count_keys(schema: dict[str, Any], names: Any) -> float:
    """The most keys that an object can have under `schema`, whose `propertyNames` is `names`."""
    closed = (
        x
        for x in (schema, keys_following(names))
        if isinstance(x, dict) and x.get("additionalProperties") is False
    )
    listed = (x.get("properties", {}) for x in closed if not x.get("patternProperties"))
    return min((len(x) for x in listed if isinstance(x, dict)), default=math.inf)


def key_pattern(names: dict[str, Any]) -> str | None:
    pattern = names.get("pattern") or KEY_FORMATS.get(str(names.get("format")))
    return pattern if isinstance(pattern, str) else None


def _only(names: Any, others: Any = False) -> dict[str, Any]:
    return {"properties": dict.fromkeys(names, True), "additionalProperties": others}


def _matching(pattern: str) -> dict[str, Any]:
    return {"patternProperties": {pattern: True}, "additionalProperties": False}
