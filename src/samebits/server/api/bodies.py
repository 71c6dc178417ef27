"""What request bodies share.

Unknown fields are ignored; known ones that are not implemented are refused.
"""

import json
import logging
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

import numpy as np
from annotated_types import Interval, MaxLen
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)

from ...params import Bias, SamplingParams, StructuredOutputsParams
from ...util.fields import Count, TokenId

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_SEQUENCES = 4096  # prompts times choices
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20
MAX_SCHEMA_BYTES = 256 << 10

_NEVER = """
    audio bad_words chat_template continue_final_message disable_additional_properties
    disable_any_whitespace documents echo functions grammar guided_choice guided_grammar guided_json
    guided_regex logits_processors prompt_embeds return_tokens_as_token_ids structural_tag suffix
    thinking_token_budget truncate_prompt_tokens use_beam_search web_search_options
    whitespace_pattern
"""
# Each would change the output, unless it has one of the values given here.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = dict.fromkeys(_NEVER.split(), ()) | {
    "best_of": (1,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "spaces_between_special_tokens": (True,),
    "function_call": ("none",),
}
_reported: set[str] = set()


def must_be(expected: str) -> WrapValidator:
    """For a union: one message, in place of one for each alternative."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"it must be {expected}") from None

    return WrapValidator(validate)


# A list stops at its first bad entry, so that an error costs no more than a success.
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
LogprobCount = Annotated[int, Interval(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, MaxLen(MAX_STOP_LENGTH)]
Stops = Annotated[
    StopString | Annotated[list[StopString], Field(max_length=MAX_STOPS, fail_fast=True)],
    must_be(f"up to {MAX_STOPS} stop strings, each of at most {MAX_STOP_LENGTH} characters"),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @model_validator(mode="after")
    def _judge_extras(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in UNIMPLEMENTED:
                if value and value not in UNIMPLEMENTED[name]:
                    hint = "; use structured_outputs" if name.startswith("guided_") else ""
                    raise ValueError(f"{name} is not supported{hint}")
            elif name not in _reported and len(_reported) < 256:
                _reported.add(name)
                log.warning("Ignoring the unknown request field %r", name[:64])
        return self


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(Body):
    schema_: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Strings | None = None
    json_object: bool | None = None


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


_sampling_types: dict[str, Any] = {field.name: field.type for field in fields(SamplingParams)} | {
    "n": Annotated[int, Interval(ge=1, le=MAX_CHOICES)],
    "max_tokens": Count,
    "prompt_logprobs": LogprobCount,
    "logit_bias": Annotated[dict[str, Bias], Field(fail_fast=True)],
    "allowed_token_ids": TokenIds,
    "stop_token_ids": TokenIds,
    "stop": Stops,
}
# Every SamplingParams field, unset by default. Each API has its own form of the other two.
_sampling_fields: dict[str, Any] = {
    name: (kind | None, None)
    for name, kind in _sampling_types.items()
    if name not in ("logprobs", "structured_outputs")
}
Sampling: Any = create_model("Sampling", __base__=Body, **_sampling_fields)


class Generation(Sampling):  # type: ignore[misc]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    priority: int | None = None
    cache_salt: str | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    user: str | None = None

    def sampling(self, defaults: dict[str, Any], **settled: Any) -> SamplingParams:
        given = {name: x for name in _sampling_fields if (x := getattr(self, name)) is not None}
        given = defaults | given | settled | {"structured_outputs": self._structure()}
        if given.get("stop") == "":
            del given["stop"]
        if biases := given.get("logit_bias"):
            given["logit_bias"] = {int(k) if k.isdecimal() else k: x for k, x in biases.items()}
        return SamplingParams(**given)

    def _structure(self) -> StructuredOutputsParams | None:
        form, x = self.response_format, self.structured_outputs
        given: dict[str, Any]
        if form and form.type != "text":
            if x:
                raise ValueError("give response_format or structured_outputs, not both")
            if form.type == "json_schema" and not form.json_schema:
                raise ValueError("a response_format of type json_schema needs json_schema")
            given = (
                {"json": form.json_schema.schema_} if form.json_schema else {"json_object": True}
            )
        elif x:
            given = {
                "json": x.schema_,
                "regex": x.regex,
                "choice": x.choice,
                "json_object": x.json_object,
            }
        else:
            return None
        check_schema_size("the output constraint", given)
        return StructuredOutputsParams(**given)


def check_schema_size(name: str, schema: Any) -> None:
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the size of {name} is over the limit of {MAX_SCHEMA_BYTES} bytes")


def may_nest_deeply(body: bytes | bytearray) -> bool:
    return body.count(b"[") + body.count(b"{") > MAX_NESTING


def check_nesting(body: bytes | bytearray) -> None:
    """Measured before parsing, which recurses."""
    if not may_nest_deeply(body):
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'"[]{}'))
    marks = np.frombuffer(unescaped.translate(None, others), np.uint8)
    quoted = np.logical_xor.accumulate(marks == ord('"'))
    steps = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
    if np.cumsum(steps[~quoted], dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise ValueError(f"the body is nested deeper than the limit of {MAX_NESTING} levels")
