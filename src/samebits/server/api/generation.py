"""The fields that completions and chat share."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from annotated_types import Interval, MaxLen
from pydantic import Field, create_model

from ...params import Bias, SamplingParams, with_defaults
from .. import limits
from .bodies import Body, TokenIds, must_be
from .forms import Structured

StopString = Annotated[str, MaxLen(limits.MAX_STOP_LENGTH)]
Stops = Annotated[
    StopString | Annotated[list[StopString], Field(max_length=limits.MAX_STOPS, fail_fast=True)],
    must_be(
        f"up to {limits.MAX_STOPS} stop strings, "
        f"each of at most {limits.MAX_STOP_LENGTH} characters"
    ),
]
BadWord = Annotated[str, MaxLen(limits.MAX_BAD_WORD_LENGTH)]

_sampling_types: dict[str, Any] = {field.name: field.type for field in fields(SamplingParams)} | {
    "n": Annotated[int, Interval(ge=1, le=limits.MAX_CHOICES)],
    "logit_bias": Annotated[dict[str, Bias], Field(fail_fast=True)],
    "allowed_token_ids": TokenIds,
    "stop_token_ids": TokenIds,
    "stop": Stops,
    "bad_words": Annotated[list[BadWord], Field(max_length=limits.MAX_BAD_WORDS, fail_fast=True)],
}
# Every SamplingParams field, unset by default, except those that each API names in its own way.
_sampling_fields: dict[str, Any] = {
    name: (kind | None, None)
    for name, kind in _sampling_types.items()
    if name not in ("logprobs", "structured_outputs", "output_kind")
}
Sampling: Any = create_model("Sampling", __base__=Structured, **_sampling_fields)


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TextPart(Body):
    type: Literal["text"] = "text"
    text: str


class Prediction(Body):
    """Text that the answer is expected to repeat much of."""

    type: Literal["content"] = "content"
    content: Annotated[
        str | Annotated[list[TextPart], Field(fail_fast=True)],
        must_be("a string or a list of text parts"),
    ]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class Generation(Sampling):  # type: ignore[misc]
    model: str | None = None
    system_fingerprint: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: int | None = None
    cache_salt: str | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    prediction: Prediction | None = None
    user: str | None = None

    def sampling(self, defaults: dict[str, Any], **resolved: Any) -> SamplingParams:
        given = {name: x for name in _sampling_fields if (x := getattr(self, name)) is not None}
        given = with_defaults(defaults, given | resolved | {"structured_outputs": self.structure()})
        if given.get("stop") == "":
            del given["stop"]
        if biases := given.get("logit_bias"):
            given["logit_bias"] = {int(k) if k.isdecimal() else k: x for k, x in biases.items()}
        return SamplingParams(**given)
