"""Asks an OpenAI-style server the same things cold, warm and under load."""

import itertools
import logging
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..endpoint import Endpoint
from .findings import QUESTIONS, SAMPLING, Answer, Finding, compare, story

log = logging.getLogger(__name__)

SENTENCES = {"short": 0, "long": 40}
TOKENS = 32
CONCURRENCY = 16


def verify_server(endpoint: Endpoint) -> Iterator[Finding]:
    bodies: dict[str, dict[str, Any]] = {}
    cold, warm, cached = {}, {}, 0
    for name, body in _requests():
        # Straight after one another, so that even a small cache holds the prompt.
        bodies[name], (cold[name], _) = body, _ask(endpoint, body)
        warm[name], hit = _ask(endpoint, body)
        cached += hit
    if not any(answer.tokens for answer in cold.values()):
        log.warning("The server returned no logprobs, so only text is compared")
    yield compare("cold, then warm", cold, warm, {"cached tokens reported": cached})

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        # New prompts in between, so that prefills share steps with the decodes.
        pairs = zip(bodies.values(), (body for _, body in _requests()), strict=True)
        replies = list(pool.map(lambda body: _ask(endpoint, body)[0], itertools.chain(*pairs)))
    loaded = dict(zip(bodies, replies[::2], strict=True))
    for group in (f"{length} {kind}" for length in SENTENCES for kind in SAMPLING):
        alone = {name: x for name, x in cold.items() if name.startswith(group)}
        yield compare(f"{group}, under load", alone, loaded, {"requests at once": CONCURRENCY})


def _requests() -> Iterator[tuple[str, dict[str, Any]]]:
    """The requests to send.

    Each prompt starts with a fresh number, so no cache has seen it, and ends in mid-sentence, so a
    chat model goes on.
    """
    for i, question in enumerate(QUESTIONS):
        for length, sentences in SENTENCES.items():
            for kind, fields in SAMPLING.items():
                prompt = f"{secrets.randbelow(10**6)}. {story(sentences, i)}\n{question}"
                body = {
                    "prompt": f"{prompt}\nAnswer: To begin with, the",
                    "max_tokens": TOKENS,
                    "logprobs": 1,
                }
                yield f"{length} {kind} {i}", body | fields


def _ask(endpoint: Endpoint, body: dict[str, Any]) -> tuple[Answer, int]:
    """The answer, and how many prompt tokens came from a cache."""
    reply = endpoint.post("/completions", body)
    try:
        [choice], usage = reply["choices"], reply.get("usage") or {}
        scores = choice.get("logprobs") or {}
        if "content" in scores:  # llama-server uses the chat form here too
            tokens = [(x["token"], x["logprob"]) for x in scores["content"]]
        else:
            tokens = list(
                zip(scores.get("tokens", ()), scores.get("token_logprobs", ()), strict=True)
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Answer(tokens, choice["text"], choice.get("finish_reason")), cached
    except (KeyError, TypeError, ValueError, AttributeError):
        raise ValueError(f"the server's reply is not a completion: {str(reply)[:200]}") from None
