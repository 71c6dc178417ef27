"""Request bodies. Unknown fields are ignored; known ones that are not implemented are refused."""

import json
import logging
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, create_model, model_validator

from ...params import SamplingParams, StructuredOutputsParams
from ...util import checks

log = logging.getLogger(__name__)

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


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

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
    choice: SkipValidation[list[str] | None] = None
    json_object: bool | None = None


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


# Every SamplingParams field, unset by default. SamplingParams itself checks the values.
_sampling_fields: dict[str, Any] = {
    field.name: (SkipValidation[field.type | None], None)  # type: ignore[misc, name-defined]
    for field in fields(SamplingParams)
    if field.name not in ("logprobs", "structured_outputs")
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
        if isinstance(biases := given.get("logit_bias"), dict):
            given["logit_bias"] = {int(k) if k.isdecimal() else k: x for k, x in biases.items()}
        params = SamplingParams(**given)
        checks.integer("n", params.n, 1, MAX_CHOICES)
        for name in ("logprobs", "prompt_logprobs"):
            checks.integer(name, getattr(params, name) or 0, 0, MAX_LOGPROBS)
        checks.integer("the number of stop strings", len(params.stop or ()), 0, MAX_STOPS)
        for stop in params.stop or ():
            checks.integer("the length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
        return params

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


class CompletionRequest(Generation):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    echo: bool | None = None
    logprobs: int | None = None


class Conversation(Body):
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None

    def template_variables(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("add_generation_prompt", "reasoning_effort")}
        return {k: x for k, x in own.items() if x is not None} | (self.chat_template_kwargs or {})


class Message(Body):
    """Extra fields reach the template, which may know them."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: SkipValidation[str | list[dict[str, Any]] | None] = None
    name: str | None = None
    tool_calls: SkipValidation[list[dict[str, Any]] | None] = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


Messages = Annotated[list[Message], Field(max_length=16384, fail_fast=True)]


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatRequest(Generation, Conversation):
    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: SkipValidation[list[int]]
