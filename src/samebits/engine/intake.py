"""Checks a request against a model, before any state changes. Any process can do it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..chat.formats import opening_phase
from ..chat.tools import Functions
from ..chat.turn import ChatTurn, prepare_prompt
from ..config import EngineConfig
from ..execution.grammars.rules import Constraint, constraint_for
from ..execution.sampler import TokenRules
from ..params import SamplingParams
from ..util import checks
from .processor import Processor
from .seeds import Seeds

PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
PIECE = 1 << 18  # characters that tokenise in a moment
SEAM = 64  # more tokens than cutting a text in two can add
MOST_TOKENS = 1 << 18  # in a text that is only counted or will be truncated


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
class CheckedParams:
    """All the work that does not depend on the prompt, so that many prompts can share it."""

    params: SamplingParams
    rules: TokenRules
    stop_ids: frozenset[int] = frozenset()
    constraint: Constraint | None = None  # only compiling it shows whether it can be enforced
    scores_only: bool = False  # its one token will be dropped, so the prompt may fill the context

    @property
    def kept_stops(self) -> frozenset[int]:
        """The stop tokens that become part of the text."""
        keeps = self.params.include_stop_str_in_output
        return frozenset(self.params.stop_token_ids or ()) if keeps else frozenset()


@dataclass(frozen=True, kw_only=True)
class CheckedRequest(CheckedParams):
    """Plain data, from which any engine with the same fingerprint makes the same answer."""

    text: str | None = None
    tokens: list[int]
    seed: int
    priority: int = 0
    cache_salt: str | None = None
    kept_tokens: frozenset[int] = frozenset()  # special tokens that a parser needs in the text
    opening_phase: str = "answer"  # only a reply that will be split may begin with reasoning


@dataclass(frozen=True, kw_only=True)
class CheckedChat:
    """A request, and the functions that its reply may call."""

    request: CheckedRequest
    functions: Functions | None


Params = SamplingParams | CheckedParams | None


class Intake:
    def __init__(self, info: ModelInfo, processor: Processor, config: EngineConfig) -> None:
        self.info, self.tokenizer, self.template = info, processor.tokenizer, processor.template
        self._max_logprobs = (
            info.vocab if config.max_logprobs in (None, -1) else config.max_logprobs
        )
        self._seeds = Seeds(config.seed)

    def check_params(self, params: Params, scores_only: bool = False) -> CheckedParams:
        if isinstance(params, CheckedParams):
            return params
        if not isinstance(params, SamplingParams | None):
            checks.refuse("sampling_params", "a SamplingParams", params)
        # A copy, checked afresh: the caller may have edited the original, and may again.
        params = replace(params) if params else SamplingParams(**self.info.defaults)
        for name in ("logprobs", "prompt_logprobs"):
            setattr(params, name, self._logprob_count(name, getattr(params, name)))
        own_stops = frozenset(params.stop_token_ids or ())
        ending_ids = own_stops | self.info.eos_ids
        self._check_against_model(params, ending_ids)
        return CheckedParams(
            params=params,
            rules=TokenRules(params, self.info.vocab, ending_ids, self._spell_bad_words(params)),
            stop_ids=own_stops if params.ignore_eos else ending_ids,
            constraint=constraint_for(params.structured_outputs, None, self.tokenizer),
            scores_only=scores_only,
        )

    def check(
        self, prompt: Any, params: Params, priority: int = 0, add_special_tokens: bool = True
    ) -> CheckedRequest:
        checked = self.check_params(params)
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        elif checks.is_list_like(prompt):
            prompt = {"prompt_token_ids": prompt}
        if not isinstance(prompt, Mapping) or not prompt.keys() & {"prompt", "prompt_token_ids"}:
            expected = "a string, token ids, or a dict with prompt or prompt_token_ids"
            checks.refuse("a prompt", expected, prompt)
        if unknown := prompt.keys() - PROMPT_KEYS:
            raise ValueError(f"a prompt has the unknown key {unknown.pop()!r}")
        text, tokens = self._fit(prompt, checked, add_special_tokens)
        salt, seed = prompt.get("cache_salt"), checked.params.seed
        return CheckedRequest(
            **vars(checked),
            text=text,
            tokens=tokens,
            priority=checks.integer("priority", priority),
            cache_salt=None if salt is None else checks.text("cache_salt", salt),
            seed=self._seeds.draw(tokens) if seed is None else seed,
        )

    def check_chat(
        self, turn: ChatTurn, params: Params, priority: int = 0, cache_salt: str | None = None
    ) -> CheckedChat:
        chat, checked = prepare_prompt(turn, self.template), self.check_params(params)
        form = checked.params.structured_outputs
        constraint = constraint_for(form, chat.functions, self.tokenizer)
        if constraint and checked.params.allowed_token_ids:
            raise ValueError("allowed_token_ids cannot be combined with a required tool call")
        prompt = {"prompt": chat.text, "cache_salt": cache_salt}
        request = self.check(prompt, checked, priority, turn.add_special_tokens)
        request = replace(request, constraint=constraint)
        if turn.reply:
            may_think = self.info.thinks or constraint is None
            request = replace(
                request,
                kept_tokens=frozenset(self.tokenizer.ids_of(*chat.tags)),
                opening_phase=chat.phase
                or opening_phase(self.tokenizer, request.tokens, may_think),
            )
        return CheckedChat(request=request, functions=chat.functions)

    def encode(self, text: str, add_special_tokens: bool, must_fit: bool = False) -> list[int]:
        """A text that is far too long is refused without the wait for all of it."""
        most, count = self.info.max_model_len, 0
        if not must_fit:
            most = max(most, MOST_TOKENS)
        for start in range(0, len(text) - PIECE, PIECE):
            count += len(self.tokenizer.encode(text[start : start + PIECE], False)) - SEAM
            if count > most and must_fit:
                raise self._too_long(f"{len(text)} characters, and more than {count} tokens")
            if count > most:
                raise ValueError(f"the text is longer than the limit of {most} tokens")
        return self.tokenizer.encode(text, add_special_tokens) if text else []

    def _fit(
        self, prompt: Mapping[str, Any], checked: CheckedParams, add_special_tokens: bool
    ) -> tuple[str | None, list[int]]:
        """A prompt's text and tokens. One that has been truncated has only tokens."""
        text, tokens = prompt.get("prompt"), prompt.get("prompt_token_ids")
        kept, specials = self._tokens_kept(checked), []
        if tokens is None:
            tokens = self.encode(checks.text("the prompt", text), add_special_tokens, not kept)
            specials = self.tokenizer.encode("") if kept and add_special_tokens else []
        tokens = checks.token_ids("the prompt", tokens, self.info.vocab)
        if kept and len(tokens) > kept:
            opening = list(itertools.takewhile(specials.__contains__, tokens[: len(specials)]))
            text, tokens = None, (opening + tokens[len(tokens) - kept + len(opening) :])[:kept]
        if not tokens:
            raise ValueError("the prompt is empty")
        if len(tokens) > self.info.max_model_len:
            raise self._too_long(str(len(tokens)))
        if len(tokens) == self.info.max_model_len and not checked.scores_only:
            raise self._too_long(f"{len(tokens)}, and at least one more is needed for the output")
        return text, tokens

    def _tokens_kept(self, checked: CheckedParams) -> int | None:
        params, longest = checked.params, self.info.max_model_len
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        output = 0 if checked.scores_only else params.max_tokens or 1
        if output >= longest:
            raise ValueError(
                f"truncate_prompt_tokens=-1 leaves no prompt: max_tokens ({output}) takes all "
                f"of max_model_len ({longest})"
            )
        return longest - output

    def _too_long(self, length: str) -> ValueError:
        # Clients recognise an overflow by these opening words.
        return ValueError(
            f"This model's maximum context length is {self.info.max_model_len} tokens "
            f"(max_model_len), but the prompt has {length}"
        )

    def _logprob_count(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        settled = (
            self.info.vocab if count == -1 else checks.integer(name, count, 0, self.info.vocab)
        )
        if settled > self._max_logprobs:
            checks.refuse(name, f"from 0 to {self._max_logprobs} (max_logprobs)", count)
        return settled

    def _spell_bad_words(self, params: SamplingParams) -> Iterator[list[int]]:
        """A word has other tokens after a space."""
        for word in params.bad_words or ():
            for spelling in (word.lstrip(), " " + word.lstrip()):
                tokens = self.tokenizer.encode(spelling, add_special_tokens=False)
                if not tokens:
                    checks.refuse("each of bad_words", "text that has tokens", word)
                yield checks.token_ids("bad_words", tokens, self.info.vocab)

    def _check_against_model(self, params: SamplingParams, ending_ids: frozenset[int]) -> None:
        info = self.info
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            checks.token_ids(name, list(getattr(params, name) or ()), info.vocab)
        for name in ("min_loops", "max_loops"):
            if (loops := getattr(params, name) or 1) > info.num_loops:
                checks.refuse(name, f"at most num_loops ({info.num_loops})", loops)
        if params.exit_threshold < 1 and not info.has_exit_gate:
            raise ValueError("exit_threshold below 1 needs an exit gate, and this model has none")
        allowed = params.allowed_token_ids
        if params.min_tokens and ending_ids.issuperset(allowed or range(info.vocab)):
            raise ValueError(
                "min_tokens forbids stop tokens, but allowed_token_ids allows no other"
            )
        if allowed and params.structured_outputs:
            raise ValueError("allowed_token_ids cannot be combined with a structured output")
        if (params.stop or params.bad_words) and not self.tokenizer.present:
            raise ValueError("stop and bad_words need a tokenizer.json, which the checkpoint lacks")
