"""Finds a function's parameters and their types, wherever its JSON schema declares them."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

KINDS: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}
# Keywords whose schemas describe the same value as the schema that holds them.
IN_PLACE = ("anyOf", "oneOf", "allOf", "then", "else")


def parameter_names(schema: Any) -> list[str]:
    return [name for node in _in_place(schema, [schema]) for name in _mapping(node, "properties")]


def types_of(schema: Any, parameter: str) -> set[str]:
    """The JSON types that a parameter may have. The set is empty if the schema names none."""
    objects = list(_in_place(schema, [schema]))
    listed = [_mapping(node, "properties").get(parameter) for node in objects]
    if not any(listed):
        listed = [node.get("additionalProperties") for node in objects]
        listed += [x for node in objects for x in _mapping(node, "patternProperties").values()]
    found = set()
    for node in _in_place(schema, listed):
        named = node.get("type")
        found |= {x for x in (named if isinstance(named, list) else [named]) if isinstance(x, str)}
        values = node.get("enum", [node["const"]] if "const" in node else [])
        for value in values if isinstance(values, list) else ():
            found |= KINDS.get(type(value), {"string"})
    return found


def _in_place(root: Any, schemas: list[Any]) -> Iterator[dict[str, Any]]:
    """The given schemas, and all the subschemas that apply to the same value."""
    nodes, seen = list(schemas), set()
    while nodes:
        node = nodes.pop()
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            nodes += [*map(node.get, IN_PLACE), _target(root, node.get("$ref"))]
            nodes += _mapping(node, "dependentSchemas").values()


def _mapping(node: dict[str, Any], keyword: str) -> dict[str, Any]:
    return node[keyword] if isinstance(node.get(keyword), dict) else {}


def _target(root: Any, reference: Any) -> Any:
    if not isinstance(reference, str) or not (reference + "/").startswith("#/"):
        return None
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        members = {str(i): x for i, x in enumerate(root)} if isinstance(root, list) else root
        root = members.get(key) if isinstance(members, dict) else None
    return root
