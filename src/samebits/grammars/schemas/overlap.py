"""Proves that no value fits two branches of a oneOf, which then means the same as anyOf."""

import functools
import itertools
from typing import Any

from .document import required_names

KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
LEVELS = 4  # how many levels of unions and properties a proof may descend


def are_disjoint(branches: list[Any], around: dict[str, Any], definitions: dict[str, Any]) -> bool:
    """Whether the branches provably share no value. `around` is the schema that holds them."""
    shared = {key: around[key] for key in ("type", "properties", "required") if key in around}
    shapes = [_Shape([shared, branch], definitions) for branch in branches]
    return all(a.excludes(b, LEVELS) for a, b in itertools.combinations(shapes, 2))


class _Shape:
    """Facts about any value that fits all of several schemas."""

    def __init__(self, schemas: list[Any], definitions: dict[str, Any]) -> None:
        self._definitions = definitions
        self._parts: dict[int, dict[str, Any]] = {}
        self.kinds = set(KINDS.values())
        self.values: set[Any] | None = None
        self.required: dict[str, None] = {}
        self.member = functools.cache(self._member)
        for schema in schemas:
            self._add(schema)

    def excludes(self, other: "_Shape", levels: int) -> bool:
        kinds = self.kinds & other.kinds
        if not kinds or (self.values and other.values and self.values.isdisjoint(other.values)):
            return True
        if not levels:
            return False
        if kinds == {"object"}:
            for name in self.required | other.required:
                if self.member(name).excludes(other.member(name), levels - 1):
                    return True
        return any(
            all(branch.excludes(b, levels - 1) for branch in union)
            for a, b in ((self, other), (other, self))
            for union in a.unions
        )

    @functools.cached_property
    def unions(self) -> list[list["_Shape"]]:
        found = (part.get(key) for part in self._parts.values() for key in ("anyOf", "oneOf"))
        return [[_Shape([x], self._definitions) for x in union] for union in found if union]

    def _member(self, name: str) -> "_Shape":
        schemas = []
        for part in self._parts.values():
            if isinstance(named := part.get("properties"), dict) and name in named:
                schemas.append(named[name])
            elif "patternProperties" not in part:
                schemas.append(part.get("additionalProperties", True))
        return _Shape(schemas, self._definitions)

    def _add(self, schema: Any) -> None:
        if schema is False:
            self.kinds = set()
        if not isinstance(schema, dict) or id(schema) in self._parts:
            return
        self._parts[id(schema)] = schema
        self.required |= dict.fromkeys(required_names(schema))
        if kinds := schema.get("type"):
            kinds = kinds if isinstance(kinds, list) else [kinds]
            self.kinds &= {"number" if kind == "integer" else kind for kind in kinds}
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            self.kinds &= {KINDS[type(value)] for value in values}
            if not any(isinstance(value, list | dict) for value in values):
                self.values = set(values)
        if "$ref" in schema:
            self._add(self._definitions[schema["$ref"].rpartition("/")[2]])
        for inner in schema.get("allOf", ()):
            self._add(inner)
