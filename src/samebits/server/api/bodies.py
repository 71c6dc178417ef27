"""How request bodies are read.

Unknown fields are ignored; known ones that are not implemented are refused.
"""

import contextlib
import json
import logging
from dataclasses import replace
from typing import Annotated, Any, Self

from annotated_types import Ge
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)

from ...intake.prompts import Prompt
from ...util import checks
from ...util.fields import TokenId
from ..limits import MAX_TOKEN_IDS

log = logging.getLogger(__name__)

_NEVER = """
    audio disable_additional_properties disable_any_whitespace documents
    ec_transfer_params echo functions guided_whitespace_pattern kv_transfer_params logits_processors
    mm_payload prompt_embeds repetition_detection return_prompt_text
    return_token_offsets return_weight_versions structural_tag suffix use_beam_search vllm_xargs
    watermarking web_search_options whitespace_pattern
"""
# Fields that would change the output, unless they are empty or have one of these values.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = dict.fromkeys(_NEVER.split(), ("", 0, [], {})) | {
    "best_of": (0, 1),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "function_call": ("", "none"),
    "length_penalty": (0, 1),
    "modalities": ([], ["text"]),
    "spaces_between_special_tokens": (True, False),
    "truncation_side": ("left",),
}
_reported: set[str] = set()


def must_be(expected: str) -> WrapValidator:
    """A validator that gives a union one error message, in place of one for each alternative."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {expected}") from None

    return WrapValidator(validate)


# A list stops at its first bad entry, so that an error costs no more than a success.
TokenIds = Annotated[list[TokenId], Field(max_length=MAX_TOKEN_IDS, fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Integers = Annotated[list[int], Field(fail_fast=True)]  # intake checks their range
Prompts = Annotated[
    str | Integers | Annotated[list[str | Integers], Field(fail_fast=True)],
    must_be("a string or a list of token ids, or a list of those"),
]
LogprobCount = Annotated[int, Ge(-1)]  # intake checks it against max_logprobs


def each_prompt(given: Any, cache_salt: str | None, noun: str, limit: int) -> list[Prompt]:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    checks.integer(f"the number of {noun}", len(prompts), 1, limit)
    return [replace(Prompt.of(x), cache_salt=cache_salt) for x in prompts]


class Tolerant(BaseModel):
    """A model that ignores unknown fields, for the parts of a history, to which clients keep adding
    fields.
    """

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_leniently(cls, value: Any, handler: Any) -> Any:
        """Accept 4.0 or "4" for 4, as data frames and shell scripts write it.

        A boolean is still not a number.
        """
        try:
            return handler(value)
        except ValidationError:
            if (meant := _as_meant(value)) is value:
                raise
            return handler(meant)


class Body(Tolerant):
    @model_validator(mode="after")
    def _judge_extras(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in UNIMPLEMENTED:
                if value is not None and value not in UNIMPLEMENTED[name]:
                    raise ValueError(f"{name} is not supported")
            elif name not in _reported and len(_reported) < 256 and len(name) <= 64:
                _reported.add(name)
                log.warning("Ignoring the unknown request field %r", name)
        return self


def _as_meant(value: Any) -> Any:
    if isinstance(value, str) and len(value) <= 32:
        with contextlib.suppress(ValueError):
            if isinstance(parsed := json.loads(value.lower()), int | float):
                value = parsed
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)  # a larger one has lost digits already
    return value
