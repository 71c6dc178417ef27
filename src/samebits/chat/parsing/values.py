"""Arguments that are not written as JSON: raw by their schema, or in Python's or Gemma's way."""

import ast
import json
import re
import warnings
from collections import deque
from typing import Any

from ..formats import GEMMA_QUOTE

WORDS = {"True": "true", "False": "false", "None": "null"}
KINDS: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}
QUOTE = re.escape(GEMMA_QUOTE)
STRINGS = rf"{QUOTE}.*?{QUOTE}" + r"""|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
TOKEN = re.compile(rf"""\s*({STRINGS}|[][(){{}},:=]|[^][(){{}},:=\s"'<]+)""", re.DOTALL)
CLOSERS = {"(": ")", "[": "]", "{": "}"}


def decode(text: str) -> Any:
    """The JSON value, or the text itself if it is not one."""
    try:
        value = json.loads(text)
        encode(value).encode()
    except (ValueError, RecursionError):
        return text
    return value


def encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def types_of(schema: Any, parameter: str) -> set[str]:
    """Those that a function's schema allows a parameter. None are known of one that it lacks."""
    found, seen = set(), set()
    properties = schema.get("properties") if isinstance(schema, dict) else None
    nodes = [properties.get(parameter)] if isinstance(properties, dict) else []
    while nodes:
        node = nodes.pop()
        if isinstance(node, str):
            found.add(node)
        elif isinstance(node, list):
            nodes += node
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            nodes += [node.get(key) for key in ("type", "anyOf", "oneOf", "allOf")]
            nodes.append(_target(schema, node.get("$ref")))
            listed = node.get("enum", [node["const"]] if "const" in node else [])
            for value in listed if isinstance(listed, list) else ():
                found |= KINDS.get(type(value), {"string"})
    return found


def typed(raw: str, types: set[str]) -> Any:
    value = decode(WORDS.get(raw, raw))
    return raw if "string" in types and not types & KINDS.get(type(value), set()) else value


def read_calls(text: str) -> list[tuple[str, str]]:
    """Names and JSON arguments, from `[f(a=1), g()]` or `call:f{a:1}`. None if it is malformed."""
    tokens, at, text = deque[str](), 0, text.strip().removeprefix("call:")
    while match := TOKEN.match(text, at):
        tokens.append(match[1])
        at = match.end()
    calls = []
    try:
        while tokens:
            if (name := tokens.popleft()) not in "[],":
                arguments = encode(_members(tokens, CLOSERS[tokens.popleft()]))
                calls.append((name, arguments.encode().decode()))
    except (LookupError, ValueError, SyntaxError, RecursionError):
        return []
    return calls if at == len(text) else []


def _members(tokens: deque[str], closer: str) -> dict[str, Any]:
    members = {}
    while (key := tokens.popleft()) != closer:
        if key != ",":
            if tokens.popleft() not in ":=":
                raise ValueError(key)
            members[_string(key)] = _value(tokens)
    return members


def _value(tokens: deque[str]) -> Any:
    if (token := tokens.popleft()) == "{":
        return _members(tokens, "}")
    if token not in CLOSERS:
        return _string(token) if token[0] in "\"'<" else json.loads(WORDS.get(token, token))
    items = []
    while tokens[0] != CLOSERS[token]:
        items.append(_value(tokens))
        if tokens[0] == ",":
            tokens.popleft()
    tokens.popleft()
    return items


def _string(token: str) -> str:
    if token.startswith(GEMMA_QUOTE):
        return token[len(GEMMA_QUOTE) : -len(GEMMA_QUOTE)]
    if token[0] not in "\"'":
        return token
    if (text := decode(token)) is not token:
        return text
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python leaves as they are
        return ast.literal_eval(token.replace("\n", "\\n"))


def _target(root: Any, reference: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root
