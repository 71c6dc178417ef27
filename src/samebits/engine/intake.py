"""Checks a request against a model, before any state changes. Any process can do it."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..chat.formats import opening_phase
from ..chat.tools import Functions
from ..chat.turn import ChatTurn, prepare_prompt
from ..execution.sampling.rules import Constraint, constraint_for
from ..params import SamplingParams
from ..util import checks
from .processor import Processor

PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What a loaded model allows, as plain data."""

    fingerprint: str
    vocab: int
    max_model_len: int
    num_loops: int
    has_exit_gate: bool
    thinks: bool  # the chat template knows reasoning tags
    eos_ids: frozenset[int]
    defaults: dict[str, Any] = field(default_factory=dict)  # from generation_config.json


@dataclass(frozen=True, kw_only=True)
class CheckedRequest:
    """Plain data, from which any engine with the same fingerprint makes the same answer."""

    text: str | None = None
    tokens: list[int]
    params: SamplingParams
    seed: int
    stop_ids: frozenset[int] = frozenset()
    priority: int = 0
    cache_salt: str | None = None
    constraint: Constraint | None = None  # only compiling it shows whether it can be enforced
    kept_tokens: frozenset[int] = frozenset()  # special tokens that a parser needs in the text


@dataclass(frozen=True, kw_only=True)
class CheckedChat:
    """A request, and what it takes to parse its reply."""

    request: CheckedRequest
    functions: Functions | None
    opening_phase: str


class Intake:
    def __init__(self, info: ModelInfo, processor: Processor) -> None:
        self.info, self.tokenizer, self.template = info, processor.tokenizer, processor.template

    def check(
        self, prompt: Any, params: SamplingParams | None, priority: int = 0
    ) -> CheckedRequest:
        if not isinstance(params, SamplingParams | None):
            checks.refuse("sampling_params", "a SamplingParams", params)
        # A copy, checked afresh: the caller may have edited the original, and may again.
        params = replace(params) if params else SamplingParams(**self.info.defaults)
        stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self.info.eos_ids
        self._check_params(params, stop_ids)

        prompt = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(prompt, Mapping) or not prompt.keys() & {"prompt", "prompt_token_ids"}:
            checks.refuse("a prompt", "a string, or a dict with prompt or prompt_token_ids", prompt)
        if unknown := prompt.keys() - PROMPT_KEYS:
            raise ValueError(f"a prompt has the unknown key {unknown.pop()!r}")
        salt = prompt.get("cache_salt")
        return CheckedRequest(
            text=prompt.get("prompt"),
            tokens=self._tokens_of(prompt),
            params=params,
            seed=secrets.randbits(53) if params.seed is None else params.seed,
            stop_ids=stop_ids,
            priority=checks.integer("priority", priority),
            cache_salt=None if salt is None else checks.text("cache_salt", salt),
            constraint=constraint_for(params.structured_outputs, None, self.tokenizer),
        )

    def check_chat(
        self,
        turn: ChatTurn,
        params: SamplingParams | None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> CheckedChat:
        chat = prepare_prompt(turn, self.template)
        tokens = self.encode(chat.text, turn.add_special_tokens)
        prompt = {"prompt": chat.text, "prompt_token_ids": tokens, "cache_salt": cache_salt}
        request = self.check(prompt, params, priority)
        constraint = constraint_for(
            request.params.structured_outputs, chat.functions, self.tokenizer
        )
        kept_tokens = frozenset(self.tokenizer.ids_of(*chat.tags))
        may_think = self.info.thinks or constraint is None
        return CheckedChat(
            request=replace(request, constraint=constraint, kept_tokens=kept_tokens),
            functions=chat.functions,
            opening_phase=opening_phase(self.tokenizer, tokens, may_think),
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Text that no tokenisation could fit is refused without the wait."""
        if len(text) > 2**20 and len(text) > self.info.max_model_len * self.tokenizer.longest_token:
            raise self._too_long(f"{len(text)} characters")
        return self.tokenizer.encode(text, add_special_tokens) if text else []

    def _tokens_of(self, prompt: Mapping[str, Any]) -> list[int]:
        tokens = prompt.get("prompt_token_ids")
        if tokens is None:
            tokens = self.encode(checks.text("the prompt", prompt.get("prompt")))
        tokens = checks.token_ids("the prompt", tokens, self.info.vocab)
        if not tokens:
            raise ValueError("the prompt is empty")
        if len(tokens) >= self.info.max_model_len:
            raise self._too_long(f"{len(tokens)}, and at least one more is needed for the output")
        return tokens

    def _too_long(self, length: str) -> ValueError:
        # Clients recognise an overflow by these opening words.
        return ValueError(
            f"This model's maximum context length is {self.info.max_model_len} tokens "
            f"(max_model_len), but the prompt has {length}"
        )

    def _check_params(self, params: SamplingParams, stop_ids: frozenset[int]) -> None:
        info = self.info
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            checks.token_ids(name, list(getattr(params, name) or ()), info.vocab)
        for name in ("logprobs", "prompt_logprobs"):
            checks.integer(name, getattr(params, name) or 0, 0, info.vocab)
        for name in ("min_loops", "max_loops"):
            if (loops := getattr(params, name) or 1) > info.num_loops:
                checks.refuse(name, f"at most num_loops ({info.num_loops})", loops)
        if params.exit_threshold < 1 and not info.has_exit_gate:
            raise ValueError("exit_threshold below 1 needs an exit gate, and this model has none")
        if params.min_tokens and stop_ids.issuperset(params.allowed_token_ids or range(info.vocab)):
            raise ValueError(
                "min_tokens forbids stop tokens, but allowed_token_ids allows no other"
            )
        if params.stop and not self.tokenizer.present:
            raise ValueError("stop strings need a tokenizer.json, which the checkpoint lacks")
