"""Requests that try to harm a server or its other clients, for the soak. They fit any vocabulary
of at least 49,152 tokens.
"""

import json
import sys

from common import HERE

sys.path.append(str(HERE.parent / "tests"))
from support.hostile import FORMS


def body(**fields):
    return json.dumps({"prompt": "a"} | fields).encode()


def constrained(**form):
    return body(structured_outputs=form, max_tokens=24)


def properties(count, prefix):
    named = {f"{prefix}{i}": {"type": "string"} for i in range(count)}
    return {"type": "object", "properties": named, "additionalProperties": False}


PAST_A_LIMIT = {
    "bytes": b" " * (17 << 20),
    "nesting": b"[" * 10**6,
    "lists": body(unknown=[[]] * 4_000_000),
    "values": body(unknown=[0] * 5_000_000),
    "prompt": body(prompt="word " * 10**6),
    "truncated prompt": body(prompt="word " * 10**6, truncate_prompt_tokens=9),
    "n": body(n=10**6),
    "prompts": body(prompt=["a"] * 10**5),
    "stops": body(stop=["a"] * 10**5),
    "bad words": body(bad_words=["a"] * 10**5),
    "token ids": body(n=128, allowed_token_ids=[5] * 2_000_000),
    "logprobs": body(logprobs=10**4),
    "enum": constrained(json={"enum": list(range(10**5))}),
    "schema size": constrained(json={"description": "a" * (3 << 20)}),
    "optional properties": constrained(json=properties(5000, "p")),
} | {name: constrained(**form) for name, form in FORMS.items()}


COSTLY = {  # but within the limits
    "biases": body(prompt=["a"] * 32, n=32, logit_bias=dict.fromkeys(map(str, range(49152)), 1)),
    "allowed ids": body(n=128, allowed_token_ids=[5] * 10**6),
    "many prompts": body(prompt=["a"] * 1024, max_tokens=100),
    "scores": body(prompt=[[5] * 300] * 8, echo=True, logprobs=20, max_tokens=0),
}


def costly(serial):
    """No grammar comes twice, so that each has to be compiled."""
    return COSTLY | {
        "choices": constrained(choice=[f"{serial} {i}" for i in range(10_000)]),
        "properties": constrained(json=properties(1000, f"p{serial}_")),
        "late blow-up": constrained(regex=f"b{{4}}{serial}" + "(a|)" * 40_000),
    }
