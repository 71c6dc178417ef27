"""A JSON schema as it was sent: its subschemas, its references and its size."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from .. import limits

MAPS = {"properties", "patternProperties"}  # keywords that hold schemas by name
HOLDERS = {  # keywords that hold one schema, or a list
    *("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}


def step(path: str, key: str | int) -> str:
    """Extend a JSON pointer. It goes into messages, so it is kept short and printable."""
    text = str(key)[:100].replace("~", "~0").replace("/", "~1")
    return f"{path}/{text if text.isprintable() else ascii(text)[1:-1]}"


def map_subschemas(keyword: str, value: Any, path: str, change: Callable[[Any, str], Any]) -> Any:
    """A keyword's value, with each schema that it holds changed."""
    path = f"{path}/{keyword}"
    if keyword in MAPS and isinstance(value, dict):
        return {name: change(x, step(path, name)) for name, x in value.items()}
    if keyword in HOLDERS and isinstance(value, list):
        return [change(x, step(path, i)) for i, x in enumerate(value)]
    return change(value, path) if keyword in HOLDERS else value


def subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for keyword, value in schema.items():
        if keyword in MAPS and isinstance(value, dict):
            yield from (x for x in value.values() if isinstance(x, dict))
        elif keyword in HOLDERS:
            held = value if isinstance(value, list) else [value]
            yield from (x for x in held if isinstance(x, dict))


def required_names(schema: dict[str, Any]) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


class Document:
    """A user's schema, indexed for references.

    Constructing it raises ValueError if the schema is past a limit.
    """

    def __init__(self, root: dict[str, Any], name: str) -> None:
        self.root, self.name = root, name
        self._places: dict[int, tuple[str, str]] = {}  # each object's path and base URI
        self._named: dict[str, Any] = {"": root}  # keyed by $id or $anchor
        self._depths: dict[int, int] = {}
        self._index(root, "#", "", 1)
        self._measure(root, 1)

    def path_of(self, schema: Any) -> str:
        return self._places[id(schema)][0]

    def target_of(self, schema: dict[str, Any]) -> dict[str, Any] | bool | None:
        """The schema in this document that a $ref names, or None. Nothing is ever fetched."""
        if not isinstance(reference := schema.get("$ref"), str):
            return None
        try:
            uri, fragment = urldefrag(_join(self._places[id(schema)][1], reference))
            pointer = unquote(fragment)
            if not pointer.startswith("/"):
                return self._named[f"{uri}#{pointer}" if pointer else uri]
            found = self._named[uri]
            for part in pointer.split("/")[1:]:
                key = part.replace("~1", "/").replace("~0", "~")
                found = found[int(key)] if isinstance(found, list) else found[key]
        except (LookupError, TypeError, ValueError):
            return None
        return found if isinstance(found, dict | bool) else None

    def _index(self, value: Any, path: str, base: str, nesting: int) -> None:
        if nesting > limits.MAX_NESTING:
            raise ValueError(f"{self.name} is nested deeper than the limit of {limits.MAX_NESTING}")
        if isinstance(value, dict):
            if isinstance(uri := value.get("$id", value.get("id")), str):
                with contextlib.suppress(ValueError):
                    if "$id" in value or "draft-04" in str(self.root.get("$schema")):
                        self._named.setdefault(uri := _join(base, uri).rstrip("#"), value)
                        base = urldefrag(uri).url
            if isinstance(anchor := value.get("$anchor"), str):
                self._named[f"{base}#{anchor}"] = value
            self._places[id(value)] = path, base
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(inner, dict | list | tuple):
                self._index(inner, step(path, key), base, nesting + 1)

    def _measure(self, schema: dict[str, Any], level: int) -> int:
        """A schema's depth, with references followed until they form a cycle."""
        if level + self._depths.get(id(schema), 1) - 1 > limits.MAX_DEPTH:
            raise ValueError(
                f"{self.name}, with each $ref followed, is deeper than the limit of "
                f"{limits.MAX_DEPTH} schemas at {self.path_of(schema)}"
            )
        if id(schema) not in self._depths:
            self._check_counts(schema)
            self._depths[id(schema)] = below = 0  # until it is measured
            if self._depths.get(id(target := self.target_of(schema))) == 0:
                self._check_progress(schema)
            for inner in (*subschemas(schema), target):
                if isinstance(inner, dict):
                    below = max(below, self._measure(inner, level + 1))
            self._depths[id(schema)] = below + 1
        return self._depths[id(schema)]

    def _check_progress(self, schema: dict[str, Any]) -> None:
        target: Any = schema
        for _ in range(limits.MAX_DEPTH):
            if not isinstance(target := self.target_of(target), dict):
                return
            if target is schema:
                where = f'"$ref" at {self.path_of(schema)} in {self.name}'
                raise ValueError(f"{where} only leads back to itself")

    def _check_counts(self, schema: dict[str, Any]) -> None:
        def where(keyword: str) -> str:
            return f'"{keyword}" at {self.path_of(schema)} in {self.name}'

        if isinstance(values := schema.get("enum"), list):
            limits.at_most(limits.MAX_CHOICES, len(values), "values", where("enum"))
        if isinstance(names := schema.get("properties"), dict):
            optional = len(names.keys() - required_names(schema))
            limits.at_most(limits.MAX_PROPERTIES, len(names), "names", where("properties"))
            limits.at_most(limits.MAX_OPTIONAL, optional, "optional names", where("properties"))
        limits.at_most(
            limits.MAX_PROPERTIES, len(required_names(schema)), "names", where("required")
        )
        if isinstance(pattern := schema.get("pattern"), str):
            limits.check_regex(pattern, where("pattern"))
        if isinstance(patterns := schema.get("patternProperties"), dict):
            for pattern in patterns:
                limits.check_regex(str(pattern), where("patternProperties"))


def _join(base: str, reference: str) -> str:
    # urljoin drops a base such as urn:x, even before a mere fragment.
    return base + reference if reference.startswith("#") else urljoin(base, reference)
