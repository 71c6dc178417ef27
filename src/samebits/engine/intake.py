"""Checks a request against a model, before any state changes."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..execution.sampling.grammar import rule_for
from ..params import SamplingParams
from ..text.tokenizer import Tokenizer
from ..util import checks

PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


@dataclass(frozen=True)
class ModelInfo:
    """What a loaded model allows. Plain data, so that other processes can check requests too."""

    fingerprint: str
    vocab: int
    max_model_len: int
    num_loops: int
    has_gate: bool
    thinks: bool  # the chat template knows reasoning tags
    eos_ids: frozenset[int]
    defaults: dict[str, Any] = field(default_factory=dict)  # from generation_config.json


@dataclass(frozen=True)
class Order:
    """A checked request, as plain data."""

    text: str | None
    tokens: list[int]
    params: SamplingParams
    seed: int
    stop_ids: frozenset[int]
    priority: int = 0
    cache_salt: str | None = None
    grammar: str | None = None  # in Lark; only compiling it shows whether it can be enforced
    kept_tokens: frozenset[int] = frozenset()  # special tokens that a parser needs in the text


def check_request(
    info: ModelInfo,
    tokenizer: Tokenizer,
    prompt: Any,
    params: SamplingParams | None,
    priority: int = 0,
) -> Order:
    if not isinstance(params, SamplingParams | None):
        checks.refuse("sampling_params", "a SamplingParams", params)
    # A copy, checked afresh: the caller may have edited the original, and may again.
    params = replace(params) if params else SamplingParams(**info.defaults)
    stop_ids = frozenset(params.stop_token_ids or ()) | (
        frozenset() if params.ignore_eos else info.eos_ids
    )
    _check_params(info, params, stop_ids)
    if params.stop and not tokenizer.present:
        raise ValueError("stop strings need a tokenizer.json, which the checkpoint lacks")

    prompt = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(prompt, Mapping) or not prompt.keys() & {"prompt", "prompt_token_ids"}:
        checks.refuse("a prompt", "a string, or a dict with prompt or prompt_token_ids", prompt)
    for key in prompt.keys() - PROMPT_KEYS:
        raise ValueError(f"a prompt has the unknown key {key!r}")
    text, tokens, salt = (prompt.get(key) for key in ("prompt", "prompt_token_ids", "cache_salt"))
    if salt is not None:
        checks.text("cache_salt", salt)
    if tokens is None:
        tokens = encode_prompt(info, tokenizer, checks.text("the prompt", text))
    tokens = checks.token_ids("the prompt", tokens, info.vocab)
    if not tokens:
        raise ValueError("the prompt is empty")
    if len(tokens) >= info.max_model_len:
        raise _too_long(info, f"{len(tokens)}, and at least one more is needed for the output")
    seed = secrets.randbits(53) if params.seed is None else params.seed
    grammar = f"start: {rule_for(form)}" if (form := params.structured_outputs) else None
    priority = checks.integer("priority", priority)
    return Order(text, tokens, params, seed, stop_ids, priority, salt, grammar)


def encode_prompt(
    info: ModelInfo, tokenizer: Tokenizer, text: str, specials: bool = True
) -> list[int]:
    """Text that no tokenisation could fit is refused without the wait."""
    if len(text) > 2**20 and len(text) > info.max_model_len * tokenizer.longest_token:
        raise _too_long(info, f"{len(text)} characters")
    return tokenizer.encode(text, specials) if text else []


def _too_long(info: ModelInfo, length: str) -> ValueError:
    # Clients recognise an overflow by these opening words.
    return ValueError(
        f"This model's maximum context length is {info.max_model_len} tokens (max_model_len), "
        f"but the prompt has {length}"
    )


def _check_params(info: ModelInfo, params: SamplingParams, stop_ids: frozenset[int]) -> None:
    for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
        checks.token_ids(name, list(getattr(params, name) or ()), info.vocab)
    for name in ("logprobs", "prompt_logprobs"):
        checks.integer(name, getattr(params, name) or 0, 0, info.vocab)
    for name in ("min_loops", "max_loops"):
        if (loops := getattr(params, name) or 1) > info.num_loops:
            checks.refuse(name, f"at most num_loops ({info.num_loops})", loops)
    if params.exit_threshold < 1 and not info.has_gate:
        raise ValueError("exit_threshold below 1 needs an exit gate, and this model has none")
    if params.min_tokens and stop_ids.issuperset(params.allowed_token_ids or range(info.vocab)):
        raise ValueError("min_tokens forbids stop tokens, but allowed_token_ids allows no other")


def generation_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """The SamplingParams fields that a generation_config.json sets."""
    same = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    names = dict(zip(same, same, strict=True)) | {"max_new_tokens": "max_tokens"}
    defaults = {ours: config[key] for key, ours in names.items() if config.get(key) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"in generation_config.json, {error}") from None
    return defaults
