"""Inputs that would harm an engine which took them as they come."""

import os
from pathlib import Path

POISONED = {
    "PYTHONPATH": os.pathsep.join(
        [str(Path(__file__).with_name("poisoned")), os.environ.get("PYTHONPATH", "")]
    ).rstrip(os.pathsep)
}
FAILS_A_STEP, FAILS_TO_BUILD = [66] * 3, [77] * 3


def chained_schema(depth):
    links = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(depth)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{depth}": {"type": "null"}}}


def chained_rules(depth):
    rules = (f'T{i}: "(" T{i + 1} ")"' for i in range(depth))
    return "\n".join(["start: T0", *rules, f'T{depth}: "x"'])


def doubling_schema(depth):
    """A short schema that has 2**depth alternatives once its references are followed."""
    either = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(depth)]
    return {"type": "object", "allOf": either}


FORMS = {
    "references": {"json": chained_schema(1250)},
    "nested text": {"json": '{"items":' * 500 + "{}" + "}" * 500},
    "alternatives": {"json": doubling_schema(40)},
    "optional characters": {"regex": "a?" * 40_000},
    "more optional characters": {"regex": "a?" * 120_000},
    "empty alternatives": {"regex": "(a|)" * 40_000},
    "nested groups": {"regex": "(" * 5000 + "a" + ")" * 5000},
    "rules": {"grammar": chained_rules(9000)},
}
# It compiles at once. Only an output that has come this far meets the blow-up.
PREFIX = 300
HIDDEN = {"regex": f"b{{{PREFIX}}}" + "(a|)" * 40_000}
