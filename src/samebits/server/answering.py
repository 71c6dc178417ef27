"""The routes that run a model or its tokenizer. Anything slow runs on a thread."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from .api.chat import ChatRequest
from .api.common import Api, Generating
from .api.encoding import Json, json_response
from .api.events import EventRequest
from .api.generation import Generation
from .api.messages.request import CountRequest
from .api.responses.request import ResponsesRequest
from .api.served import Served
from .api.table import MODEL_ROUTES
from .api.tokenize import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from .api.tokens import render
from .asking import Asked, handler_for
from .errors import ApiError, checking_request
from .recording import Caller

SEED_HEADER, FINGERPRINT_HEADER = "X-Samebits-Seed", "X-Samebits-Fingerprint"
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def answering_routes() -> APIRouter:
    routes = APIRouter()
    streams: Any = {200: {"content": {"text/event-stream": {}}}}
    for api, paths, *_ in MODEL_ROUTES:
        replies = streams if issubclass(api, Generating) else None
        for path in paths:
            routes.post(path, name=api.__name__.lower(), responses=replies)(_model_endpoint(api))
    for path, kind, answer in (
        ("/v1/responses/input_tokens", ResponsesRequest, count_response_tokens),
        ("/v1/messages/count_tokens", CountRequest, count_message_tokens),
        ("/v1/chat/completions/render", ChatRequest, render),
        ("/tokenize", TokenizeRequest, tokenize),
        ("/detokenize", DetokenizeRequest, detokenize),
    ):
        routes.post(path, name=answer.__name__)(_text_endpoint(kind, answer))
    routes.get("/tokenizer_info")(tokenizer_info)
    return routes


def count_response_tokens(served: Served, body: ResponsesRequest) -> Json:
    return {"object": "response.input_tokens", "input_tokens": _count(served, body)}


def count_message_tokens(served: Served, body: CountRequest) -> Json:
    return {"input_tokens": _count(served, body)}


async def tokenizer_info(handler: Asked) -> Json:
    intake = handler.served.intake
    return intake.tokenizer.named | {"chat_template": intake.template.sources.get("default")}


def _model_endpoint(api: type[Api]) -> Callable[..., Awaitable[Response]]:
    async def endpoint(body: Any, request: Request) -> Response:
        if wanted := request.headers.get(FINGERPRINT_HEADER):
            body.system_fingerprint = body.system_fingerprint or wanted
        if issubclass(api, Generating):
            _take_seed(body, request)
        handler, state = await handler_for(request, body.model), request.state
        caller = Caller.of(request.headers, handler.served.options.all_keys())
        if issubclass(api, Generating) and body.stream:
            events = await handler.stream(api, body, state.cleanup, caller, state.report)
            return StreamingResponse(events, 200, STREAM_HEADERS, "text/event-stream")
        whole = await handler.whole(api, body, state.cleanup, caller, state.report)
        return await asyncio.to_thread(json_response, whole)

    endpoint.__annotations__["body"] = api.body_type  # FastAPI validates by this annotation
    return endpoint


def _text_endpoint(kind: type, answer: Any) -> Callable[..., Awaitable[Response]]:
    async def endpoint(body: Any, request: Request) -> Response:
        served = (await handler_for(request, body.model)).served
        with checking_request():
            return await run_in_threadpool(lambda: json_response(answer(served, body)))

    endpoint.__annotations__["body"] = kind
    return endpoint


def _take_seed(body: Generation, request: Request) -> None:
    if body.seed in (None, -1) and (seed := request.headers.get(SEED_HEADER)):
        if not re.fullmatch("-?[0-9]{1,20}", seed):
            raise ApiError(400, f"{SEED_HEADER} must be an integer, got {seed[:40]!r}")
        body.seed = int(seed)


def _count(served: Served, body: EventRequest) -> int:
    turn = served.with_template(body.with_history(served.store).turn(), body)
    return served.intake_for(body.model).count_tokens(turn)
