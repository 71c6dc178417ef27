"""What a request asks for."""

import json
from dataclasses import dataclass, replace
from typing import Any

from .util import checks


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A form that the output must take. Give exactly one."""

    json: dict[str, Any] | str | None = None
    """A JSON schema, or its text."""
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    """Any JSON object."""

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
        elif self.choice is not None:
            choices = checks.items("structured_outputs.choice", self.choice)
            self.choice = [checks.text("each of structured_outputs.choice", x) for x in choices]
            if not self.choice:
                raise ValueError("structured_outputs.choice must not be empty")
        else:
            checks.flag("structured_outputs.json_object", self.json_object)


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. Names, meanings and defaults are vLLM's."""

    n: int = 1
    """Independent choices for each prompt."""
    max_tokens: int | None = 16
    """Most tokens in a choice. None runs to max_model_len."""
    min_tokens: int = 0
    """Tokens to generate before anything may stop a choice."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int | None = 0
    """Keep this many of the likeliest tokens. 0, -1 and None keep all."""
    top_p: float = 1.0
    """Keep the fewest likeliest tokens whose probabilities reach this sum."""
    min_p: float = 0.0
    """Drop tokens that are less likely than this share of the likeliest."""
    seed: int | None = None
    """Without one (or with -1), a fresh seed is drawn and reported."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token already in the output."""
    frequency_penalty: float = 0.0
    """Subtracted once for each time a token is already in the output."""
    repetition_penalty: float = 1.0
    """Divides positive and multiplies negative logits of tokens in the prompt or the output."""
    logit_bias: dict[int, float] | None = None
    """Added to the logits of these tokens: -100 to 100."""
    allowed_token_ids: list[int] | None = None
    """The only tokens that may be chosen."""
    stop: str | list[str] | None = None
    """Strings that end a choice."""
    stop_token_ids: list[int] | None = None
    """Tokens that end a choice, besides the model's own."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or token in the text."""
    ignore_eos: bool = False
    """Generate past the model's end-of-sequence tokens."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    logprobs: int | None = None
    """Report each generated token's logprob, and those of this many of the likeliest."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    structured_outputs: StructuredOutputsParams | None = None
    """A JSON schema, regular expression or list of choices that the output must follow."""
    min_loops: int = 1
    """Looped models: the earliest loop after which a generated token may exit."""
    max_loops: int | None = None
    """Looped models: the most loops for a generated token. Default: num_loops."""
    exit_threshold: float = 1.0
    """Looped models: exit once the gate's cumulative probability reaches this. 1 is off."""

    def __post_init__(self) -> None:
        for name, least in {"n": 1, "min_tokens": 0, "min_loops": 1}.items():
            setattr(self, name, checks.integer(name, getattr(self, name), least))
        optional = {"max_tokens": 1, "top_k": -1, "logprobs": 0, "prompt_logprobs": 0}
        for name, least in (optional | {"max_loops": 1}).items():
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), least))
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if self.seed == -1 else self.seed
        self.temperature = checks.real("temperature", self.temperature, 0)
        self.top_p = checks.positive("top_p", self.top_p, 1)
        self.repetition_penalty = checks.real(
            "repetition_penalty", self.repetition_penalty, 1e-6, 1e6
        )
        for name in ("min_p", "exit_threshold"):
            setattr(self, name, checks.real(name, getattr(self, name), 0, 1))
        for name in ("presence_penalty", "frequency_penalty"):
            setattr(self, name, checks.real(name, getattr(self, name), -2, 2))
        for name in ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens"):
            checks.flag(name, getattr(self, name))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            checks.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.max_loops is not None and self.min_loops > self.max_loops:
            checks.refuse("min_loops", f"at most max_loops ({self.max_loops})", self.min_loops)
        self._check_lists()

    def _check_lists(self) -> None:
        """These are copied too, so that the caller's later edits reach no running request."""
        if self.stop is not None:
            stops = [self.stop] if isinstance(self.stop, str) else checks.items("stop", self.stop)
            self.stop = [checks.text("each stop string", stop) for stop in stops]
            if "" in self.stop:
                raise ValueError("stop must not contain an empty string")
        for name in ("stop_token_ids", "allowed_token_ids"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.token_ids(name, getattr(self, name)))
        if self.allowed_token_ids == []:
            raise ValueError("allowed_token_ids must not be empty")
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                checks.refuse(
                    "structured_outputs", "a StructuredOutputsParams", self.structured_outputs
                )
            self.structured_outputs = replace(self.structured_outputs)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, dict):
                checks.refuse("logit_bias", "a dict from token id to bias", self.logit_bias)
            tokens = checks.token_ids("logit_bias", self.logit_bias.keys())
            biases = (checks.real("logit_bias", x, -100, 100) for x in self.logit_bias.values())
            self.logit_bias = dict(zip(tokens, biases, strict=True))
