"""What a request was made from, as JSON, so that it can be recorded and checked again later."""

import base64
import io
import json
from collections.abc import Mapping
from dataclasses import fields, replace
from datetime import datetime
from typing import Any

import numpy as np
from PIL import Image

from ..chat.turn import ChatTurn, ReplyRules
from ..media.pictures import UndecodedImage
from ..params import SamplingParams, StructuredOutputsParams
from ..util import checks
from .prompts import Prompt

Json = dict[str, Any]


def describe_prompt(prompt: Prompt, add_special_tokens: bool) -> Json:
    given = {"text": prompt.text, "add_special_tokens": add_special_tokens}
    if prompt.tokens is not None:
        given = {"token_ids": prompt.tokens}
    return as_json(given | {"images": prompt.images})


def describe_turn(turn: ChatTurn) -> Json:
    return as_json(vars(turn) | {"reply": turn.reply and vars(turn.reply)})


def turn_from(given: Json) -> ChatTurn:
    turn = ChatTurn(**given)
    reply, time = given["reply"], given["time"]
    return replace(turn, reply=reply and ReplyRules(**reply), time=datetime.fromisoformat(time))


def prompt_from(given: Json, cache_salt: str | None = None) -> Prompt:
    text, tokens = given.get("text"), given.get("token_ids")
    return Prompt(text=text, tokens=tokens, images=given["images"], cache_salt=cache_salt)


def describe_params(params: SamplingParams) -> Json:
    """The parameters that differ from their defaults, and `max_tokens`."""
    given = {
        field.name: value
        for field in fields(params)
        if (value := getattr(params, field.name)) != field.default and field.name != "output_kind"
    }
    if form := params.structured_outputs:
        given["structured_outputs"] = {k: x for k, x in vars(form).items() if x is not None}
    return as_json(given | {"max_tokens": params.max_tokens})


def params_from(given: Json) -> SamplingParams:
    given = dict(given)
    if form := given.get("structured_outputs"):
        given["structured_outputs"] = StructuredOutputsParams(**form)
    if biases := given.get("logit_bias"):
        given["logit_bias"] = {int(token): bias for token, bias in biases.items()}
    return SamplingParams(**given)


def as_json(value: Any) -> Any:
    """A copy in JSON's types. An image becomes a data: URL, without loss."""
    return json.loads(json.dumps(value, default=_plain, skipkeys=True))


def _plain(value: Any) -> Any:
    is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1
    if is_pixels or isinstance(value, Image.Image):
        UndecodedImage(value).decode().decode().save(file := io.BytesIO(), "PNG", compress_level=1)
        value = file.getvalue()
    if isinstance(value, bytes | bytearray):
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if checks.is_list_like(value) else str(value)
