"""The KL divergence between two models that are never loaded together.

The first leaves its likeliest tokens at each position of its own answer, and the second is asked
for the same. All other tokens count as one, so the result is a lower bound.
"""

from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from ..backends.specs import Array
from ..engine.core import Engine
from ..execution.reading import HEAD_ROWS
from ..intake.checked import CheckedPooling, CheckedPrompt, CheckedRequest

TOP = 128
LIKELIEST = np.dtype([("token", "<i4"), ("logprob", "<f4")])
LEAST_MASS = 1e-7  # of all other tokens; less would be rounding


def reading_of(engine: Engine, request: CheckedRequest, answer: list[int]) -> CheckedPooling:
    """A request for the hidden rows that predict an answer's tokens, as far as the context goes."""
    prompt = {field.name: getattr(request, field.name) for field in fields(CheckedPrompt)}
    prompt["tokens"] = tokens = (request.tokens + answer[:-1])[: engine.info.capacity]
    return CheckedPooling(
        **prompt,
        positions=range(len(request.tokens) - 1, len(tokens)),
        rows="all",
        width=engine.info.pooling.row_width,
        activation=None,
    )


def logprobs_of(engine: Engine, request: CheckedRequest, hidden: Array) -> Iterator[Array]:
    """The whole distribution after each hidden row."""
    runner, adapter = engine.parts.executor.runner, engine.parts.adapters.find(request.adapter)
    for start in range(0, len(hidden), HEAD_ROWS):
        rows = hidden[start : start + HEAD_ROWS]
        logits = runner.logits(runner.backend.upload(rows), [adapter] * len(rows))
        for row in runner.backend.download(logits, runner.vocab):
            shifted = row - row.max()
            yield shifted - np.log(np.exp(shifted).sum(dtype=np.float64)).astype(np.float32)


def likeliest(logprobs: Array) -> Array:
    top = np.empty(TOP, LIKELIEST)
    top["token"], top["logprob"], count = 0, -np.inf, min(TOP, len(logprobs))
    top["token"][:count] = tokens = np.argpartition(-logprobs, count - 1)[:count]
    top["logprob"][:count] = logprobs[tokens]
    return top


def divergence(top: Array, logprobs: Array) -> float:
    """The KL divergence, in nats, from the distribution that `top` is of to another."""
    top = top[np.isfinite(top["logprob"]) & (top["token"] < len(logprobs))]
    ours, theirs = top["logprob"].astype(np.float64), logprobs[top["token"]].astype(np.float64)
    rest, their_rest = (max(1 - np.exp(x).sum(), LEAST_MASS) for x in (ours, theirs))
    return max(float(np.exp(ours) @ (ours - theirs) + rest * np.log(rest / their_rest)), 0.0)
