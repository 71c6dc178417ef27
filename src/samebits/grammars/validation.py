"""Asks llguidance whether it accepts a grammar. That needs no vocabulary."""

import json
from typing import Any

import llguidance

from .limits import LIMITS

# Left unbounded, a model can spend its whole answer on whitespace.
JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,24}"}


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(_with_options(schema))}"


def objection_to(grammar: str) -> str:
    """llguidance's error for a grammar, which may quote the grammar, or an empty string."""
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return messages[0] if failed else ""


def as_grammar(schema: dict[str, Any]) -> str:
    """A schema as a standalone grammar.

    Trials of small schemas are twenty times as quick this way as within Lark.
    """
    return json.dumps({"grammars": [{"json_schema": _with_options(schema)}]})


def _with_options(schema: dict[str, Any]) -> dict[str, Any]:
    # Any options of the schema's own are replaced, since `lenient` would drop keywords.
    return schema | {"x-guidance": JSON_OPTIONS}
