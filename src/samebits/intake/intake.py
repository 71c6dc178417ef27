"""Checks a request against a model, before any state changes. Any process can do it."""

import copy
import hashlib
import itertools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Self

from ..chat.formats import ReplyFormat, opening_phase
from ..chat.reply import Reply
from ..chat.thinking_budget import ThinkingBudget
from ..chat.tools import Functions
from ..chat.turn import ChatTurn
from ..config import EngineConfig
from ..execution.sampler import TokenRules
from ..grammars.rules import constraint_for
from ..params import LoRARequest, SamplingParams, with_defaults
from ..refusals import refuse_request
from ..util import checks
from .checked import CheckedParams, CheckedPrompt, CheckedRequest, ModelInfo, Source
from .pooling import PoolingIntake
from .processor import Processor
from .prompts import Prompt, PromptReader, refuse_to_cut_images
from .seeds import Seeds
from .source import Json, describe_prompt, describe_turn, prompt_from, turn_from

PREDICTED_CHARACTERS = 8  # characters of a prediction that are read, for each token of context


@dataclass(frozen=True, kw_only=True)
class CheckedChat:
    """A request, and the functions that its reply may call."""

    request: CheckedRequest
    functions: Functions | None
    format: ReplyFormat
    tags: frozenset[int]  # the special tokens that the reply's parser reads

    def reply(self, choice: int) -> Reply:
        identity = self._identity + b"%d/" % choice
        return Reply(self.format, self.request.opening_phase, self.functions, identity)

    @cached_property
    def _identity(self) -> bytes:
        """A hash of the prompt and, if sampled, the noise key. Call ids derive from it."""
        request = self.request
        key = request.noise_key if request.params.temperature else 0
        return hashlib.sha256(b"%d/" % key + array("i", request.tokens).tobytes()).digest()


Params = SamplingParams | CheckedParams | None


class Intake:
    def __init__(self, info: ModelInfo, processor: Processor, config: EngineConfig) -> None:
        self.info, self.tokenizer, self.template = info, processor.tokenizer, processor.template
        self._max_logprobs = (
            info.vocab if config.max_logprobs in (None, -1) else config.max_logprobs
        )
        self.seeds, self.keeps_sources = Seeds(config.seed), bool(config.record)
        self.prompts = PromptReader(info, processor, config)
        self.pooling = PoolingIntake(info, self.tokenizer, self.prompts)

    def with_info(self, info: ModelInfo) -> Self:
        """An intake for the same model with other weights or adapters.

        It shares this intake's seeds.
        """
        other = copy.copy(self)
        other.info, other.prompts = info, copy.copy(self.prompts)
        other.prompts.adapter = info.adapter
        other.pooling = PoolingIntake(info, self.tokenizer, other.prompts)
        return other

    def with_adapter(self, digest: bytes, lora_request: LoRARequest | None = None) -> Self:
        other = self.with_info(replace(self.info, adapter=digest))
        other.prompts.lora_request = lora_request
        return other

    def check_params(self, params: Params) -> CheckedParams:
        if isinstance(params, CheckedParams):
            return params
        if not self.info.generates:
            raise ValueError(
                "this model, as it is loaded, has no head to generate with; it can only "
                + ("classify and score" if self.info.pooling.labels else "embed")
            )
        if not isinstance(params, SamplingParams | None):
            checks.refuse("sampling_params", "a SamplingParams", params)
        # Check a fresh copy, since the caller may edit the original at any time.
        params = (
            replace(params) if params else SamplingParams(**with_defaults(self.info.defaults, {}))
        )
        for name in ("logprobs", "prompt_logprobs"):
            setattr(params, name, self._logprob_count(name, getattr(params, name)))
        if params.logprob_token_ids:
            params.logprobs = 0
        own_stops = frozenset(params.stop_token_ids or ())
        ending_ids = own_stops | self.info.eos_ids
        self._check_against_model(params, ending_ids)
        banned = [*self._spell_bad_words(params), *map(list, self.info.banned)]
        return CheckedParams(
            params=params,
            rules=TokenRules(params, self.info.vocab, ending_ids, banned),
            stop_ids=own_stops if params.ignore_eos else ending_ids,
            constraint=constraint_for(
                params.structured_outputs, None, self.tokenizer, ReplyFormat()
            ),
        )

    def check(
        self, prompt: Any, params: Params, priority: int = 0, add_special_tokens: bool = True
    ) -> CheckedRequest:
        checked, prompt = self.check_params(params), Prompt.of(prompt)
        if self.keeps_sources and prompt.tokens is not None:  # an iterator is read only once
            prompt = replace(prompt, tokens=checks.items("the prompt", prompt.tokens))
        request = self._request(prompt, checked, priority, add_special_tokens)
        if not self.keeps_sources:
            return request
        return replace(request, source=Source(given=describe_prompt(prompt, add_special_tokens)))

    def check_chat(
        self, turn: ChatTurn, params: Params, priority: int = 0, cache_salt: str | None = None
    ) -> CheckedChat:
        checked = self.check_params(params)
        turn = replace(
            turn,
            messages=checks.items("a conversation", turn.messages),
            time=turn.time or self.template.now or datetime.now(),
        )
        prompt, chat = self.prompts.render(turn, cache_salt)
        form = chat.format if turn.reply else ReplyFormat()
        constraint = constraint_for(
            checked.params.structured_outputs, chat.functions, self.tokenizer, form
        )
        if constraint and checked.params.allowed_token_ids:
            raise ValueError("allowed_token_ids cannot be combined with a required or strict call")
        if constraint and form.has_channels and turn.continue_final_message:
            raise ValueError("under this chat template, a continued message cannot be constrained")
        request = self._request(prompt, checked, priority, turn.add_special_tokens, chat.format)
        request = replace(request, constraint=constraint)
        if turn.reply:
            may_think = chat.thinks or constraint is None or constraint.allows_prose
            request = replace(
                request,
                kept_tokens=frozenset(self.tokenizer.ids_of(*form.tags(bool(chat.functions)))),
                opening_phase=chat.phase
                or opening_phase(self.tokenizer, request.tokens, form, may_think),
            )
        tags, source = request.kept_tokens, None
        if self.keeps_sources:
            given = describe_turn(turn)
            source = Source(given=given, format=form, functions=chat.functions, tags=tags)
        request = replace(
            request, kept_tokens=tags if turn.shows_tags else frozenset(), source=source
        )
        return CheckedChat(request=request, functions=chat.functions, format=form, tags=tags)

    def check_source(
        self, given: Json, params: Params, cache_salt: str | None = None
    ) -> CheckedRequest:
        """Check a recorded request again. The result has a source, whatever the options say."""
        intake = copy.copy(self)
        intake.keeps_sources = True
        if "messages" in given:
            return intake.check_chat(turn_from(given), params, 0, cache_salt).request
        prompt = prompt_from(given, cache_salt)
        return intake.check(prompt, params, 0, given.get("add_special_tokens", True))

    def predicted_tokens(self, prediction: str | list[int]) -> "array[int]":
        """A prediction's tokens.

        Unusable parts are dropped, since a prediction never changes an answer.
        """
        longest = self.info.max_model_len
        if isinstance(prediction, str):
            text = checks.text("prediction", prediction[: PREDICTED_CHARACTERS * longest])
            prediction = self.tokenizer.encode(text, False) if self.tokenizer.present else []
        return array("i", (token for token in prediction[:longest] if 0 <= token < self.info.vocab))

    def count_tokens(self, turn: ChatTurn) -> int:
        prompt, _ = self.prompts.render(turn)
        return len(self.prompts.read(prompt, 0, turn.add_special_tokens, must_fit=False).tokens)

    def _request(
        self,
        prompt: Prompt,
        checked: CheckedParams,
        priority: int,
        add_special_tokens: bool,
        form: ReplyFormat | None = None,
    ) -> CheckedRequest:
        fitted, thinking = self._fit(prompt, checked, priority, add_special_tokens), None
        if (budget := checked.params.thinking_token_budget) is not None:
            form = form or self.template.reply_format
            thinking = ThinkingBudget.after(fitted.tokens, budget, form, self.tokenizer)
        seed, key = self.seeds.noise_for(fitted, checked.params)
        return CheckedRequest(
            **vars(checked), **vars(fitted), seed=seed, noise_key=key, thinking=thinking
        )

    def _fit(
        self, prompt: Prompt, checked: CheckedParams, priority: int, add_special_tokens: bool
    ) -> CheckedPrompt:
        """Tokenise, truncate, and check the length. A truncated prompt loses its text."""
        kept = self._tokens_kept(checked)
        read = self.prompts.read(prompt, priority, add_special_tokens, must_fit=not kept)
        tokens = read.tokens
        if kept and len(tokens) > kept:
            refuse_to_cut_images(read, kept)
            has_specials = add_special_tokens and prompt.tokens is None
            specials = self.tokenizer.encode("") if has_specials else []
            opening = list(itertools.takewhile(specials.__contains__, tokens[: len(specials)]))
            tokens = (opening + tokens[len(tokens) - kept + len(opening) :])[:kept]
            read = replace(read, text=None, tokens=tokens)
        self.info.check_length(len(tokens), 0 if checked.scores_only else 1)
        return read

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

    def _logprob_count(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        resolved = (
            self.info.vocab if count == -1 else checks.integer(name, count, 0, self.info.vocab)
        )
        if resolved > self._max_logprobs:
            checks.refuse(name, f"from 0 to {self._max_logprobs} (max_logprobs)", count)
        return resolved

    def _spell_bad_words(self, params: SamplingParams) -> Iterator[list[int]]:
        """The tokens of each bad word, with and without a leading space."""
        for word in params.bad_words or ():
            for spelling in (word.lstrip(), " " + word.lstrip()):
                tokens = self.tokenizer.encode(spelling, add_special_tokens=False)
                if not tokens:
                    checks.refuse("each of bad_words", "text that has tokens", word)
                yield checks.token_ids("bad_words", tokens, self.info.vocab)

    def _check_against_model(self, params: SamplingParams, ending_ids: frozenset[int]) -> None:
        info = self.info
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            checks.token_ids(name, list(getattr(params, name) or ()), info.vocab)
        for name in ("min_loops", "max_loops"):
            if (loops := getattr(params, name) or 1) > info.num_loops:
                checks.refuse(name, f"at most num_loops ({info.num_loops})", loops)
        refuse_request(params, info.traits, info.num_loops)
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
