"""Lark rules for a call's arguments, in the syntaxes that do not write one JSON object.

Only listed properties are allowed, in their order. Values that a syntax writes as JSON are left to
`fit`.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import llguidance

from ..chat.formats import GEMMA_QUOTE, Pairs
from . import limits
from .schemas.document import Document, required_names
from .schemas.fit import fit

NOTES = {"title", "description", "default", "examples", "format", "$schema", "$comment", "$id"}
NOTES |= {"$defs", "definitions", "deprecated", "readOnly", "writeOnly"}
TYPES = ["string", "number", "boolean", "null", "array", "object"]
KEYWORDS = {  # the keywords enforced for each type that is not written as JSON
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
FOLLOWED = {"type", "enum", "const", *NOTES, *NUMERIC}.union(*KEYWORDS.values())
XML = Pairs("<parameter=", ">\n", "\n</parameter>\n")


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """Collects named rules, and what they leave unenforced."""

    def __init__(self, tag_ids: dict[str, int]) -> None:
        self.tag_ids, self.lines, self.gaps = tag_ids, list[str](), list[str]()

    def add(self, body: str, prefix: str = "part") -> str:
        """Add a rule, and return its name. A prefix in capitals makes the rule one lexeme."""
        self.lines.append(f"{prefix}_{len(self.lines)}: {body}")
        return f"{prefix}_{len(self.lines) - 1}"

    def tag(self, text: str) -> str:
        """The rule for fixed text. Each tag in it that is a token must be that token."""
        before, rest = self.at_first_token(text)
        return " ".join(filter(None, (before and quote(before), rest)))

    def at_first_token(self, text: str) -> tuple[str, str]:
        """The text before the first tag that is a token, and the rule for all the rest."""
        found = [(text.index(tag), -len(tag), tag) for tag in self.tag_ids if tag in text]
        if not found:
            return text, ""
        before, tag, after = text.partition(min(found)[2])
        return before, f"<[{self.tag_ids[tag]}]> {self.tag(after)}".rstrip()

    def json(self, document: Document, strict: bool) -> str:
        rule, gaps = fit(document, strict)
        self.gaps += gaps
        return self.add(rule)


class Arguments:
    """Writes the rules for one function's arguments."""

    def __init__(self, rules: Rules, document: Document, strict: bool) -> None:
        self._rules, self._document, self._strict = rules, document, strict
        # Keyed by the schema's id, since a schema may contain itself.
        self._gemma_values: dict[int, str] = {}
        self._anything: dict[str, Any] = {}

    def pairs(self, pairs: Pairs) -> str:
        def member(key: str, schema: Any) -> str:
            return f"{self._rules.tag(pairs.before_key)} {quote(key)} {self._paired(schema, pairs)}"

        return self._members(self._document.root, "", member)

    def python(self) -> str:
        def value(schema: Any) -> str:
            is_flag = isinstance(schema, dict) and schema.get("type") == "boolean"
            is_flag = is_flag and schema.keys() <= {"type", *NOTES}
            return '("True" | "False")' if is_flag else self._json(schema)

        return self._members(
            self._document.root, ", ", lambda key, inner: f"{quote(key + '=')} {value(inner)}"
        )

    def gemma(self) -> str:
        return self._gemma(self._document.root)

    def _members(
        self, schema: Any, separator: str, member: Callable[[str, Any], str], sort: bool = False
    ) -> str:
        self._require(schema, FOLLOWED)
        required, listed = dict.fromkeys(required_names(schema), True), schema.get("properties")
        properties = dict(listed) if isinstance(listed, dict) else {}
        properties |= {key: True for key in required if key not in properties}
        limits.at_most(limits.MAX_OPTIONAL, len(properties), "properties", self._document.name)
        keys = sorted(properties, key=str.lower) if sort else list(properties)
        first = rest = '""'  # the rules from this property on, without and with an earlier one
        for key in reversed([key for key in keys if properties[key] is not False]):
            with_member = f"{self._rules.add(member(key, properties[key]))} {rest}"
            later = f"{quote(separator)} {with_member}"
            first = self._rules.add(with_member if key in required else f"{with_member} | {first}")
            rest = self._rules.add(later if key in required else f"{later} | {rest}")
        return first

    def _paired(self, schema: Any, pairs: Pairs) -> str:
        """The rule for a value and the text around it."""
        rules, cases = self._rules, self._cases(schema, set())
        before_string, before = (rules.tag(pairs.before_value.format(x)) for x in ("true", "false"))
        if all(kind != "string" for kind, _ in cases):
            return f"{before} {self._json(schema)} {rules.tag(pairs.after_value)}"
        written = (
            f"{before_string} {self._raw_until(case, pairs.after_value)}"
            if kind == "string"
            else f"{before} {self._json(case, kind)} {rules.tag(pairs.after_value)}"
            for kind, case in cases
        )
        return f"({' | '.join(written)})"

    def _raw_until(self, schema: dict[str, Any], end: str) -> str:
        """The rule for a raw string and its end. The end's text must be in the string's lexeme."""
        spelt, rest = self._rules.at_first_token(end)
        lexeme = f"({self._raw(schema, end.strip())}) {spelt and quote(spelt)}"
        return f"{self._rules.add(lexeme, 'RAW')} {rest}"

    def _gemma(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else self._anything
        if id(schema) not in self._gemma_values:
            line = len(self._rules.lines)
            name = self._gemma_values[id(schema)] = self._rules.add("")
            cases = [self._gemma_case(*case) for case in self._cases(schema, set())]
            self._rules.lines[line] = f"{name}: {' | '.join(cases)}"
        return self._gemma_values[id(schema)]

    def _gemma_case(self, kind: str, schema: dict[str, Any]) -> str:
        rules, mark = self._rules, self._rules.tag(GEMMA_QUOTE)
        if kind == "string" and GEMMA_QUOTE in rules.tag_ids:
            return f"{mark} {rules.add(self._raw(schema, GEMMA_QUOTE), 'RAW')} {mark}"
        if kind == "string":
            return rules.add(f"{mark} ({self._raw(schema, GEMMA_QUOTE)}) {mark}", "RAW")
        if kind not in KEYWORDS:
            return self._json(schema, kind)
        self._require(schema, FOLLOWED - {"enum", "const"})
        if kind == "array":
            items = self._gemma(schema.get("items"))
            return f'"[" {_repeated(items, schema.get("minItems"), schema.get("maxItems"))} "]"'
        others = schema.get("additionalProperties", True)
        if schema.get("properties") or required_names(schema) or others is False:
            members = self._members(
                schema,
                ",",
                lambda key, inner: f"{quote(key + ':')} {self._gemma(inner)}",
                sort=True,
            )
        else:
            members = _repeated(rules.add(f"/[a-zA-Z0-9_.-]+:/ {self._gemma(others)}"), 0, None)
        return f'"{{" {members} "}}"'

    def _cases(self, schema: Any, seen: set[int]) -> list[tuple[str, dict[str, Any]]]:
        """Each type that a schema allows, with the subschema that describes it."""
        schema = schema if isinstance(schema, dict) else self._anything
        if id(schema) in seen:
            return []
        seen.add(id(schema))
        for keyword in ("$ref", "anyOf", "oneOf"):
            if keyword in schema:
                self._require(schema, {"type", *NOTES, keyword} - {"oneOf"})
                branches = (
                    [self._document.target_of(schema)] if keyword == "$ref" else schema[keyword]
                )
                return [case for branch in branches for case in self._cases(branch, seen)]
        kinds = schema.get("type", TYPES)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if (listed := _listed(schema)) is not None:
            kinds = [kind for kind in kinds if any(_is_of(kind, value) for value in listed)]
        return [(kind, schema) for kind in kinds]

    def _raw(self, schema: dict[str, Any], forbidden: str) -> str:
        """A lexeme for the characters of a raw string."""
        self._require(schema, FOLLOWED)
        if (listed := _listed(schema)) is not None:
            return " | ".join(quote(value) for value in listed if isinstance(value, str))
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        patterns = [f"(?s:.{{{least},{most}}})"]
        if isinstance(pattern := schema.get("pattern"), str):
            limits.check_regex(pattern, self._document.name)
            is_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
            before, after = ("" if x else "(?s:.*)" for x in (pattern.startswith("^"), is_anchored))
            inner = pattern.removeprefix("^").removesuffix("$" if is_anchored else "")
            patterns.append(f"{before}(?:{inner}){after}")
        allowed = " & ".join(f"/{llguidance.regex_to_lark(x, 'dw')}/" for x in patterns)
        return f"{allowed} & ~(/(?s:.*)/ {quote(forbidden)} /(?s:.*)/)"

    def _json(self, schema: Any, kind: str | None = None) -> str:
        """The rule for a JSON value. Its references point into a copy of the whole schema."""
        typed = (schema if isinstance(schema, dict) else {}) | ({"type": kind} if kind else {})
        if '"$ref"' in json.dumps(typed):
            text = json.dumps(typed | {"$defs": {"whole": self._document.root}})
            typed = json.loads(re.sub(r'(?<="\$ref": "#)', "/$defs/whole", text))
        return self._rules.json(Document(typed, self._document.name), self._strict)

    def _require(self, schema: dict[str, Any], followed: set[str]) -> None:
        for keyword in sorted(schema.keys() - followed):
            where = f"{self._document.path_of(schema)} in {self._document.name}"
            gap = f'"{keyword}" at {where} cannot be enforced in this model\'s form of call'
            if self._strict:
                raise ValueError(gap)
            self._rules.gaps.append(gap)


def _listed(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _is_of(kind: str, value: Any) -> bool:
    types = {"string": (str,), "boolean": (bool,), "array": (list,), "object": (dict,)}
    return value is None if kind == "null" else type(value) in types.get(kind, (int, float))


def _repeated(item: str, least: int | None, most: int | None) -> str:
    if most == 0:
        return ""
    some = f'{item} ("," {item}){{{max((least or 0) - 1, 0)},{"" if most is None else most - 1}}}'
    return some if least else f"({some})?"
