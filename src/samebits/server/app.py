"""The routes."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..version import VERSION
from .admin import Admin
from .api.bodies import Body
from .api.chat import ChatRequest
from .api.common import Api, Generating
from .api.encoding import Json, json_response
from .api.events import EventRequest
from .api.generation import Generation
from .api.messages.request import CountRequest
from .api.responses.request import ResponsesRequest
from .api.table import MODEL_ROUTES
from .api.tokenize import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from .api.tokens import render
from .conversations import Conversations
from .description import Description
from .errors import EXPECTED, ApiError, ErrorBody, checking_request, explain
from .handler import Handler
from .middleware import RequestMiddleware
from .recording import Caller
from .stored_responses import StoredResponses

SEED_HEADER, FINGERPRINT_HEADER = "X-Samebits-Seed", "X-Samebits-Fingerprint"


class Routes:
    """The route handlers.

    Probes are coroutines that never wait, and anything slow runs on a thread.
    """

    def __init__(self, handler: Handler) -> None:
        self._handler, self._served, self._engines = handler, handler.served, handler.engines

    def endpoint_for(self, api: type[Api]) -> Callable[..., Awaitable[Response]]:
        async def endpoint(body: Any, request: Request) -> Response:
            if wanted := request.headers.get(FINGERPRINT_HEADER):
                body.system_fingerprint = body.system_fingerprint or wanted
            if issubclass(api, Generating):
                return await self._generate(api, body, request)
            return await self._whole(api, body, request)

        endpoint.__annotations__["body"] = api.body_type  # FastAPI validates by this annotation
        return endpoint

    def count_response_tokens(self, body: ResponsesRequest) -> Json:
        return {"object": "response.input_tokens", "input_tokens": self._count(body)}

    def count_message_tokens(self, body: CountRequest) -> Json:
        return {"input_tokens": self._count(body)}

    def render(self, body: ChatRequest) -> Response:
        with checking_request():
            return json_response(render(self._served, body))

    def tokenize(self, body: TokenizeRequest) -> Response:
        with checking_request():
            return json_response(tokenize(self._served, body))

    def detokenize(self, body: DetokenizeRequest) -> Response:
        with checking_request():
            return json_response(detokenize(self._served, body))

    async def tokenizer_info(self) -> Json:
        intake = self._served.intake
        return intake.tokenizer.named | {"chat_template": intake.template.sources.get("default")}

    async def health(self) -> Response:
        self._handler.require_engine()
        return Response()

    async def metrics(self) -> Response:
        return Response(await self._engines.render_metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _generate(
        self, api: type[Generating], body: Generation, request: Request
    ) -> Response:
        if body.seed in (None, -1) and (seed := request.headers.get(SEED_HEADER)):
            if not re.fullmatch("-?[0-9]{1,20}", seed):
                raise ApiError(400, f"{SEED_HEADER} must be an integer, got {seed[:40]!r}")
            body.seed = int(seed)
        if body.stream:
            caller = self._caller(request)
            events = await self._handler.stream(api, body, request.state.cleanup, caller)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, 200, headers, "text/event-stream")
        return await self._whole(api, body, request)

    async def _whole(self, api: type[Api], body: Body, request: Request) -> Response:
        whole = await self._handler.whole(api, body, request.state.cleanup, self._caller(request))
        return await asyncio.to_thread(json_response, whole)

    def _caller(self, request: Request) -> Caller:
        return Caller.of(request.headers, self._served.options.all_keys())

    def _count(self, body: EventRequest) -> int:
        with checking_request():
            turn = self._served.with_template(body.with_history(self._served.store).turn(), body)
            return self._served.intake_for(body.model).count_tokens(turn)


def create_app(handler: Handler) -> ASGIApp:
    routes, options = Routes(handler), handler.served.options
    errors: Any = {"default": {"description": "An error", "model": ErrorBody}}
    streams: Any = {200: {"content": {"text/event-stream": {}}}}
    app = FastAPI(title="samebits", version=VERSION, openapi_url=None, responses=errors)
    for api, paths, _ in MODEL_ROUTES:
        replies = streams if issubclass(api, Generating) else None
        for path in paths:
            app.post(path, name=api.__name__.lower(), responses=replies)(routes.endpoint_for(api))
    app.post("/v1/responses/input_tokens")(routes.count_response_tokens)
    app.post("/v1/messages/count_tokens")(routes.count_message_tokens)
    app.post("/v1/chat/completions/render")(routes.render)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/tokenizer_info")(routes.tokenizer_info)
    app.get("/health", response_class=Response)(routes.health)
    app.head("/health", include_in_schema=False)(routes.health)
    app.get("/metrics", response_class=PlainTextResponse)(routes.metrics)
    Description(handler, app).add_routes()
    if store := handler.served.store:
        StoredResponses(store).add_routes(app)
        Conversations(store, options).add_routes(app)
    if options.enable_updates:
        Admin(handler).add_routes(app)
    for kind in (*EXPECTED, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    guarded, origins = RequestMiddleware(app, options), options.allowed_origins
    return CORSMiddleware(guarded, origins, ["*"], ["*"]) if origins else guarded


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return explain(error).response(request.scope["path"])
    response = ApiError(error.status_code, error.detail).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response
