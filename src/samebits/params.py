"""The parameters of a request."""

import copy
import json
import os
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Annotated, Any, Literal, Self, TypeAlias

from annotated_types import Ge, Interval, MaxLen, MinLen

from .util import checks
from .util.fields import Count, PositiveInt, Share, TokenId, check_fields
from .vllm_options.requests import POOLING, SAMPLING, STRUCTURE
from .vllm_options.table import also_takes

Penalty: TypeAlias = Annotated[float, Interval(ge=-2, le=2)]
PoolingTask: TypeAlias = Literal["embed", "classify", "token_embed", "token_classify"]
Bias: TypeAlias = Annotated[float, Interval(ge=-100, le=100)]
Seed: TypeAlias = Annotated[int, Interval(ge=-(2**63), lt=2**64)]


class RequestOutputKind(IntEnum):
    """What each of a request's outputs holds, when the engine is stepped by hand."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@also_takes(STRUCTURE)
@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A form that the output must take. Give exactly one."""

    json: dict[str, Any] | str | None = None
    """A JSON schema, or its text."""
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    """Any JSON object."""
    grammar: str | None = None
    """A grammar in GBNF or Lark."""

    def __post_init__(self) -> None:
        given = [name for name, x in vars(self).items() if x is not None and x is not False]
        if len(given) != 1:
            checks.refuse("structured_outputs", "exactly one of " + ", ".join(vars(self)), given)
        if self.json is not None:
            try:
                text = self.json if isinstance(self.json, str) else json.dumps(self.json)
                self.json = json.loads(text)
            except (TypeError, ValueError, RecursionError) as error:
                raise ValueError(f"structured_outputs.json is not valid JSON: {error}") from None
            if not isinstance(self.json, dict):
                checks.refuse("structured_outputs.json", "a JSON schema", self.json)
        elif self.regex is not None:
            checks.text("structured_outputs.regex", self.regex)
        elif self.grammar is not None:
            checks.text("structured_outputs.grammar", self.grammar)
        elif self.choice is not None:
            choices = checks.items("structured_outputs.choice", self.choice)
            self.choice = [checks.text("each of structured_outputs.choice", x) for x in choices]
            if not self.choice:
                raise ValueError("structured_outputs.choice must not be empty")
        else:
            checks.flag("structured_outputs.json_object", self.json_object)


@also_takes(SAMPLING)
@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. Names, meanings and defaults are vLLM's."""

    n: PositiveInt = 1
    """Independent choices for each prompt."""
    max_tokens: Count | None = 16
    """Most tokens in a choice. None runs to max_model_len, and 0 only scores the prompt."""
    min_tokens: Count = 0
    """Tokens to generate before anything may stop a choice."""
    temperature: Annotated[float, Ge(0)] = 1.0
    """0 is greedy."""
    top_k: Annotated[int, Ge(-1)] | None = 0
    """Keep this many of the likeliest tokens. 0, -1 and None keep all."""
    top_p: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """Keep the fewest likeliest tokens whose probabilities reach this sum."""
    min_p: Share = 0.0
    """Drop tokens that are less likely than this share of the likeliest."""
    seed: Seed | None = None
    """Without one (or with -1), a fresh seed is drawn and reported."""
    noise_key: Seed | None = None
    """The key of the sampling noise. Default: one that follows from the seed and the prompt."""
    noise_offset: Annotated[int, Interval(ge=0, lt=2**53)] | None = None
    """The noise position of the first output token. Default: the prompt's length."""
    presence_penalty: Penalty = 0.0
    """Subtracted from the logit of each token already in the output."""
    frequency_penalty: Penalty = 0.0
    """Subtracted once for each time a token is already in the output."""
    repetition_penalty: Annotated[float, Interval(ge=1e-6, le=1e6)] = 1.0
    """Divides positive and multiplies negative logits of tokens in the prompt or the output."""
    logit_bias: dict[TokenId, Bias] | None = None
    """Added to the logits of these tokens: -100 to 100."""
    allowed_token_ids: Annotated[list[TokenId], MinLen(1)] | None = None
    """The only tokens that may be chosen."""
    bad_words: list[str] | None = None
    """Words and phrases whose usual tokens, with or without a space before, never appear."""
    stop: str | list[str] | None = None
    """Strings that end a choice."""
    stop_token_ids: list[TokenId] | None = None
    """Tokens that end a choice, besides the model's own."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or token in the text."""
    ignore_eos: bool = False
    """Generate past the model's end-of-sequence tokens."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    logprobs: Annotated[int, Ge(-1)] | None = None
    """Report each generated token's logprob, and those of this many of the likeliest; -1 is all."""
    logprob_token_ids: Annotated[list[TokenId], MaxLen(128)] | None = None
    """Report these tokens' logprobs at each generated position, in place of the likeliest's."""
    prompt_logprobs: Annotated[int, Ge(-1)] | None = None
    """Like `logprobs`, for the prompt's tokens."""
    truncate_prompt_tokens: Annotated[int, Ge(-1)] | None = None
    """Keep only this many of the prompt's last tokens. -1 keeps what fits beside max_tokens."""
    structured_outputs: StructuredOutputsParams | None = None
    """A JSON schema, regular expression, grammar or list of choices that the output must follow."""
    thinking_token_budget: Annotated[int, Ge(-1)] | None = None
    """Most tokens of reasoning. The end tag then follows, and the answer. -1 is no limit."""
    min_loops: PositiveInt = 1
    """Looped models: the earliest loop after which a generated token may exit."""
    max_loops: PositiveInt | None = None
    """Looped models: the most loops for a generated token. Default: num_loops."""
    exit_threshold: Share = 1.0
    """Looped models: exit once the gate's cumulative probability reaches this. 1 is off."""
    output_kind: Annotated[int, Interval(ge=0, le=2)] = 0
    """What `step` returns, as a `RequestOutputKind`: all so far, what is new, or only the end."""

    def __post_init__(self) -> None:
        check_fields(self)
        if self.seed == -1:
            self.seed = None
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            checks.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.max_loops is not None and self.min_loops > self.max_loops:
            checks.refuse("min_loops", f"at most max_loops ({self.max_loops})", self.min_loops)
        if self.truncate_prompt_tokens == 0:
            checks.refuse("truncate_prompt_tokens", "at least 1, or -1", 0)
        for word in self.bad_words or ():
            if not checks.text("each of bad_words", word).strip():
                checks.refuse("each of bad_words", "more than white space", word)
        if self.stop is not None:
            stops = [self.stop] if isinstance(self.stop, str) else self.stop
            self.stop = [checks.text("each stop string", stop) for stop in stops]
            if "" in self.stop:
                raise ValueError("stop must not contain an empty string")
        if self.structured_outputs is not None:
            self.structured_outputs = replace(self.structured_outputs)  # a checked copy

    def clone(self) -> Self:
        return copy.deepcopy(self)


@also_takes(POOLING)
@dataclass(kw_only=True)
class PoolingParams:
    """How to embed, classify or score."""

    dimensions: PositiveInt | None = None
    """Keep only an embedding's first numbers, before it is normalised."""
    use_activation: bool | None = None
    """Normalise an embedding, or make probabilities of logits. Default: as the checkpoint says."""
    truncate_prompt_tokens: Annotated[int, Ge(-1)] | None = None
    """Cut the input to this many tokens, special ones included. -1 cuts it to max_model_len."""
    truncation_side: Literal["left", "right"] | None = None
    """The end that is cut off. Default: the tokenizer's, which is usually the right."""
    task: PoolingTask | None = None
    """What is returned. Each method of `LLM` but `encode` sets it."""

    def __post_init__(self) -> None:
        check_fields(self)
        if self.truncate_prompt_tokens == 0:
            checks.refuse("truncate_prompt_tokens", "at least 1, or -1", 0)

    def clone(self) -> Self:
        return copy.copy(self)


@dataclass(frozen=True)
class LoRARequest:
    """An adapter for a request. Only the contents of its folder matter, and not its name or id."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


def with_defaults(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A request's sampling fields over a checkpoint's. A default `min_tokens` yields to a limit."""
    fields = defaults | given
    limit = fields.get("max_tokens", SamplingParams.max_tokens)
    if "min_tokens" in defaults and "min_tokens" not in given and limit is not None:
        fields["min_tokens"] = min(fields["min_tokens"], limit)
    return fields
