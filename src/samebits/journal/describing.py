"""Turns a checked request and what it generated into a step."""

import os
import time
from collections import abc
from dataclasses import replace

from ..config import EngineConfig
from ..engine.request import Request
from ..engine.transcript import Generated, message_of
from ..intake.checked import CheckedRequest, ModelInfo
from ..intake.intake import CheckedChat, Intake
from ..intake.source import as_json, describe_params
from ..outputs import Logprobs, finite
from ..version import VERSION
from .steps import Answer, Json, Setup, Step, TopLogprobs

# The options that a replay needs: those that choose the files, and those in the fingerprint.
ANSWER_OPTIONS = """
    revision tokenizer tokenizer_revision chat_template hf_overrides generation_config dtype
    max_model_len load_format quantization num_loops kv_layout initial_state kv_cache_dtype
    logprobs_mode language_model_only mm_processor_kwargs runner convert pooler_config
    override_generation_config default_chat_template_kwargs mmproj
"""


def describe_origin(model: str, config: EngineConfig, info: ModelInfo) -> Json:
    """The `model` and the `options` of a `Setup`."""
    given = {name: getattr(config, name) for name in ANSWER_OPTIONS.split()}
    options = {name: x for name, x in given.items() if x != getattr(EngineConfig, name)}
    if config.num_blocks or config.kv_cache_memory_bytes:  # these may have lowered it
        options["max_model_len"] = info.max_model_len
    if config.pooler_config:
        options["pooler_config"] = vars(config.pooler_config)
    return {"model": model, "options": as_json(options)}


def describe_setup(info: ModelInfo, request: CheckedRequest) -> Setup:
    """What an engine's info says of the model behind a request."""
    named = (x.path for x in info.named_adapters.values() if x.digest == request.adapter)
    path = os.fspath(request.lora_request.lora_path) if request.lora_request else next(named, None)
    return Setup(
        fingerprint=info.fingerprint_with(request.adapter),
        parts=info.fingerprint_parts | {"adapter": request.adapter and request.adapter.hex()},
        updates=list(info.updates),
        adapter=os.path.abspath(path) if path and os.path.isdir(path) else path,
        release=VERSION,
    )


def describe_step(
    intake: Intake,
    request: CheckedRequest,
    setup: Setup,
    choices: abc.Sequence[Generated],
    prompt_logprobs: abc.Sequence[Logprobs | None] | None,
) -> Step:
    source, tokenizer, chat = request.source, intake.tokenizer, None
    assert source
    given = source.given
    if source.format:
        functions, form = source.functions, source.format
        chat = CheckedChat(request=request, functions=functions, format=form, tags=source.tags)
    elif "token_ids" in given:
        given = given | {"text": tokenizer.decode(request.tokens)}
    answers = [
        Answer(
            text=choice.text,
            message=message_of(intake, chat, index, choice) if chat else None,
            finish_reason=choice.finish_reason or "abort",
            stop_reason=choice.stop_reason,
            token_ids=choice.token_ids,
            tokens=list(map(tokenizer.token_text, choice.token_ids)),
            logprobs=list(map(finite, choice.token_logprobs)),
            top_logprobs=None if choice.logprobs is None else list(map(_pairs, choice.logprobs)),
            exit_loops=choice.exit_loops if intake.info.num_loops > 1 else None,
            segments=[segment._asdict() for segment in choice.segments]
            if any(segment.fingerprint != setup.fingerprint for segment in choice.segments)
            else None,
        )
        for index, choice in enumerate(choices)
    ]
    return Step(
        setup=setup,
        source=given,
        prompt_token_ids=request.tokens,
        prompt_logprobs=[_pairs(x) if x else None for x in prompt_logprobs or ()] or None,
        answers=answers,
        params=describe_params(request.params),
        seed=request.seed,
        noise_key=request.noise_key,
    )


def describe_request(intake: Intake, request: Request, setup: Setup) -> Step:
    """The step of a request that ran in this process."""
    choices = [choice.generated() for choice in request.choices]
    step = describe_step(intake, request.checked, setup, choices, request.prompt_logprobs)
    return timed(step, request.arrived, request.first_token_at, request.leader.cached or 0)


def first_fingerprint(choices: abc.Sequence[Generated]) -> str | None:
    """The fingerprint under which a request began, if it has any token."""
    return next((x.segments[0].fingerprint for x in choices if x.segments), None)


def timed(step: Step, arrived: float, first_token_at: float | None, cached_tokens: int) -> Step:
    """The step with its timings, if it ends now. The times given are of the monotonic clock."""
    seconds = time.monotonic() - arrived
    return replace(
        step,
        started=time.time() - seconds,
        first_token_seconds=first_token_at and round(first_token_at - arrived, 6),
        seconds=round(seconds, 6),
        cached_tokens=cached_tokens,
    )


def _pairs(entries: Logprobs) -> TopLogprobs:
    return [[token, finite(entry.logprob)] for token, entry in entries.items()]
