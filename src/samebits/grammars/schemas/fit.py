"""Reduces a schema to the keywords that llguidance accepts.

llguidance does not say where in a schema it fails, and what it lacks often depends on nearby
keywords. So it is tried on ever smaller parts, and finally on each keyword.
"""

import bisect
import functools
from typing import Any

from ..validation import as_grammar, json_rule, objection_to
from .document import Document, required_names, subschemas
from .equivalents import count_keys, equivalent, key_pattern, keys_following
from .flatten import LACKING, Flat, Gap, Node
from .overlap import are_disjoint

# Of two keywords that conflict, the one that is tried later gives way.
TURNS = {"type": -1, "properties": -1, "required": -1, "format": 1, "oneOf": 1}
ANYTHING = "#/$defs/anything"
UNKNOWN = "no such format is known"
REASONS = {
    **dict.fromkeys(LACKING, "it has no equivalent in a grammar here"),
    **dict.fromkeys(
        ("minProperties", "maxProperties"), "it needs every listed property to be required"
    ),
    "pattern": "it is malformed or too complex, or has a look-around, a back-reference or \\b",
    "patternProperties": "its patterns may overlap, or one is malformed or has a look-around",
}


def fit(document: Document, strict: bool) -> tuple[str, list[str]]:
    """The schema as a Lark expression, and a line for each keyword that this does not enforce.

    If `strict`, such keywords are refused instead, except formats, which only annotate.
    """
    if not objection_to(as_grammar(document.root)):
        return json_rule(document.root), []
    fitter = _Fitter(Flat(document))
    schema = fitter.run(document.name)
    lines = {
        (keyword, path): f'"{keyword}" at {path} in {document.name} cannot be enforced: {reason}'
        for keyword, path, reason in fitter.gaps
    }
    if strict and (refused := [x for (keyword, _), x in lines.items() if keyword != "format"]):
        more = f"; and {len(refused) - 5:,} more" if len(refused) > 5 else ""
        raise ValueError("; ".join(refused[:5]) + more)
    return json_rule(schema), list(lines.values())


class _Fitter:
    def __init__(self, flat: Flat) -> None:
        self._flat, self.gaps = flat, flat.gaps
        self._unions: list[tuple[Node, list[Any]]] = []  # each oneOf that became an anyOf
        self._objection_to = functools.cache(objection_to)
        self._targets = {id(node): node["$ref"] for node in flat.referrers}

    def run(self, name: str) -> dict[str, Any]:
        # At first references lead nowhere, so that a trial costs only as much as its part.
        flat = self._flat
        self._connect(flat.referrers, 0)
        self._fit(flat.root, needed=True)
        for definition in flat.definitions.values():
            self._fit(definition, needed=False)
        self._fit_references(name)
        for node, branches in self._unions:
            if not are_disjoint(branches, node, flat.definitions):
                self.gaps.append(Gap("oneOf", node.path, "a value may fit several branches"))
        return self._whole()

    def _fit(self, node: Any, needed: bool) -> None:
        """Reduce one node. `needed` means that every answer must have a value for it."""
        if not isinstance(node, Node) or not self._objection(node, needed):
            return
        musts = set()
        if needed and isinstance(named := node.get("properties"), dict):
            musts = {id(named.get(name)) for name in required_names(node)}
        # A key's schema is read, not compiled.
        for inner in subschemas({k: x for k, x in node.items() if k != "propertyNames"}):
            self._fit(inner, id(inner) in musts)
        if self._objection(node, needed):
            self._fit_keywords(node, needed)

    def _fit_keywords(self, node: Node, needed: bool) -> None:
        kept: set[str] = set()
        extras: list[Any] = []

        def draft(*more: Any) -> dict[str, Any]:
            # The order of keys sets the answer's order.
            schema = {key: x for key, x in node.items() if key in kept}
            if more := (*extras, *more):
                schema["allOf"] = [{"allOf": schema.get("allOf", [True])}, *more]
            return schema

        for keyword in sorted(node, key=lambda key: TURNS.get(key, 0)):
            kept.add(keyword)
            if not (objection := self._objection(draft(), needed)):
                continue
            kept.remove(keyword)
            other = self._stand_in(keyword, node)
            if other is not None and not (objection := self._objection(draft(other), needed)):
                extras.append(other)
                if keyword == "oneOf":
                    self._unions.append((node, node[keyword]))
                continue
            reason = _reason(keyword, objection)
            if reason != UNKNOWN or "pattern" not in kept:  # zod's formats only name its patterns
                self.gaps.append(Gap(keyword, node.path, reason))
        if "patternProperties" in node.keys() - kept:
            kept.discard("additionalProperties")  # it would now apply to those keys too
        fitted = draft()
        node.clear()
        node.update(fitted)

    def _stand_in(self, keyword: str, node: Node) -> Any:
        if keyword == "oneOf":
            return {"anyOf": node[keyword]}
        names = node.get("propertyNames", True)
        if (target := self._targets.get(id(names))) and len(names) == 1:
            names = self._flat.definitions[target.rpartition("/")[2]]
        if keyword == "maxProperties":
            is_implied = type(node[keyword]) is int and count_keys(node, names) <= node[keyword]
            return is_implied or None
        if keyword != "propertyNames":
            return equivalent(keyword, node)
        if isinstance(names, Node) and "format" in names and not key_pattern(names):
            self.gaps.append(Gap("format", names.path, "it is not known for keys"))
        return keys_following(names)

    def _fit_references(self, name: str) -> None:
        """Reconnect the references, and drop each one that makes the whole schema fail."""
        nodes = sorted((node for node in self._flat.referrers if "$ref" in node), key=len)

        def objection(count: int) -> str:
            self._connect(nodes, count)
            return self._objection_to(as_grammar(self._whole()))

        while objection(len(nodes)):
            count = bisect.bisect(range(len(nodes)), False, key=lambda n: bool(objection(n)))
            if not count:
                raise ValueError(f"{name} cannot be enforced: it is too complex")
            reason = _reason("$ref", objection(count))
            del (node := nodes.pop(count - 1))["$ref"]
            self.gaps.append(Gap("$ref", node.path, reason))

    def _connect(self, nodes: list[Node], count: int) -> None:
        for i, node in enumerate(nodes):
            node["$ref"] = self._targets[id(node)] if i < count else ANYTHING

    def _whole(self) -> dict[str, Any]:
        return self._flat.root | {"$defs": self._flat.definitions | {"anything": True}}

    def _objection(self, schema: dict[str, Any], needed: bool) -> str:
        branches = [schema] if needed else [schema, {"type": "null"}]
        return self._objection_to(as_grammar({"anyOf": branches, "$defs": {"anything": True}}))


def _reason(keyword: str, objection: str) -> str:
    """Why a keyword cannot be enforced. llguidance's own message would quote the grammar."""
    cause = objection.partition("\n")[0]
    if "Unknown format" in cause:
        return UNKNOWN
    if "Unsatisfiable schema" in cause:
        return "no value can satisfy it"
    if "circular references" in cause or "stack level" in cause:
        return "a recursive reference cannot be combined with other keywords"
    if "too large" in cause or "too big" in cause or "recursion limit" in cause:
        return "it is too complex"
    return REASONS.get(keyword, "its value is malformed or out of range")
