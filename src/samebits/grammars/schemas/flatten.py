"""Copies the keywords of a schema that constrain, with every reference's target in one table."""

import functools
from typing import Any, NamedTuple

from .document import HOLDERS, MAPS, Document, map_subschemas, required_names

# Keywords that llguidance lacks, each with the type that it constrains, if there is just one.
LACKING = {
    **dict.fromkeys(("uniqueItems", "contains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("propertyNames", "unevaluatedProperties", "dependencies"), "object"),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), "object"),
    **dict.fromkeys(("not", "if", "$dynamicRef", "$recursiveRef"), None),
}
LOWER, UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
CONSTRAINING = {
    *(*MAPS, *HOLDERS, *LACKING, *LOWER, *UPPER, "multipleOf", "type", "enum", "const", "required"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
}
LARGEST = 9 * 10**18  # llguidance writes the digits of a bound from a 64-bit integer

Tags = tuple[str, ...]


class Gap(NamedTuple):
    """A keyword that is not enforced."""

    keyword: str
    path: str
    reason: str


class Node(dict[str, Any]):
    """A schema, with its path in the original document."""

    path: str


class Flat:
    def __init__(self, document: Document) -> None:
        self._document = document
        self.gaps: list[Gap] = []
        self.definitions: dict[str, Any] = {}
        self.referrers: list[Node] = []
        self._names: dict[tuple[int, Tags], str] = {}
        self._waiting: list[tuple[str, Any, Tags]] = []
        self.root: Node = self._copy(document.root, "#")
        for name, target, tags in self._waiting:  # the list grows during the loop
            path = document.path_of(target) if isinstance(target, dict) else "#"
            self.definitions[name] = self._copy(target, path, tags)

    def _copy(self, schema: Any, path: str, tags: Tags = ()) -> Any:
        """Copy a schema's constraining keywords.

        `tags` are the properties that tell apart the branches of enclosing unions.
        """
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            parent, _, keyword = path.rpartition("/")
            self.gaps.append(Gap(keyword, parent, "it is not a schema"))
            return True
        node = Node()
        node.path = path
        for keyword, value in schema.items():
            if keyword == "$ref":
                self._refer(node, self._document.target_of(schema), tags)
            elif keyword == "oneOf":
                copy = functools.partial(self._copy, tags=_add_tag(schema, tags))
                node[keyword] = map_subschemas(keyword, value, path, copy)
            elif keyword in CONSTRAINING and not _excludes_nothing(keyword, schema):
                node[keyword] = map_subschemas(keyword, _clamp(keyword, value), path, self._copy)
        # A tag with a default is optional, but a value without it might fit several branches.
        if tags and not {"$ref", "oneOf"} & node.keys():
            node["required"] = [*required_names(node), *tags]
        return node

    def _refer(self, node: Node, target: Any, tags: Tags) -> None:
        if target is None:
            self.gaps.append(Gap("$ref", node.path, "it names nothing in this schema"))
            return
        if (key := (id(target), tags)) not in self._names:
            self._names[key] = str(len(self._names))
            self._waiting.append((self._names[key], target, tags))
        node["$ref"] = f"#/$defs/{self._names[key]}"
        self.referrers.append(node)


def _add_tag(schema: dict[str, Any], tags: Tags) -> Tags:
    match schema:
        case {"discriminator": {"propertyName": str(name)}} if name not in tags:
            return (*tags, name)
    return tags


def _excludes_nothing(keyword: str, schema: dict[str, Any]) -> bool:
    value, kinds = schema[keyword], schema.get("type")
    kind = "string" if keyword == "format" else LACKING.get(keyword)
    if kind and kinds and kind not in (kinds if isinstance(kinds, list) else [kinds]):
        return True
    match keyword:
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "not":
            return value is False
        case "if":
            return all(schema.get(branch, True) in (True, {}) for branch in ("then", "else"))
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
        case "additionalItems":
            return not isinstance(schema.get("items"), list)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(x in (True, {}, []) for x in value.values())
    return False


def _clamp(keyword: str, value: Any) -> Any:
    """A bound clamped to llguidance's range.

    Bounds only move inwards, so every answer stays valid.
    """
    if type(value) not in (int, float):
        return value
    if keyword in LOWER:
        return max(value, -LARGEST)
    return min(value, LARGEST) if keyword in UPPER else value
