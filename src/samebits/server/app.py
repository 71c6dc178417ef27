"""The routes."""

import asyncio
import re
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
from .api.chat import Chat, ChatRequest
from .api.common import Api, Generating
from .api.completions import Completion, CompletionRequest
from .api.encoding import Json, encode_large
from .api.events import EventRequest
from .api.generation import Generation
from .api.messages.events import Messages
from .api.messages.request import CountRequest, MessagesRequest
from .api.pooling import (
    Classify,
    Embeddings,
    Pooling,
    PoolingRequest,
    Rerank,
    RerankRequest,
    Score,
    ScoreRequest,
)
from .api.responses.events import Responses
from .api.responses.request import ResponsesRequest
from .api.tokenize import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from .api.tokens import Tokens, TokensRequest, render
from .description import Description
from .errors import EXPECTED, ApiError, ErrorBody, checking_request, explain
from .handler import Handler
from .middleware import RequestMiddleware

SEED_HEADER = "X-Samebits-Seed"


class Routes:
    """Probes are coroutines that never wait; anything slow runs on a thread."""

    def __init__(self, handler: Handler) -> None:
        self._handler, self._served, self._engines = handler, handler.served, handler.engines

    async def completions(self, body: CompletionRequest, request: Request) -> Response:
        return await self._answer(Completion, body, request)

    async def chat_completions(self, body: ChatRequest, request: Request) -> Response:
        return await self._answer(Chat, body, request)

    async def responses(self, body: ResponsesRequest, request: Request) -> Response:
        return await self._answer(Responses, body, request)

    async def messages(self, body: MessagesRequest, request: Request) -> Response:
        return await self._answer(Messages, body, request)

    def count_response_tokens(self, body: ResponsesRequest) -> Json:
        return {"object": "response.input_tokens", "input_tokens": self._count(body)}

    def count_message_tokens(self, body: CountRequest) -> Json:
        return {"input_tokens": self._count(body)}

    async def generate_tokens(self, body: TokensRequest, request: Request) -> Response:
        return await self._answer(Tokens, body, request)

    async def embeddings(self, body: PoolingRequest, request: Request) -> Response:
        return await self._whole(Embeddings, body, request)

    async def pooling(self, body: PoolingRequest, request: Request) -> Response:
        return await self._whole(Pooling, body, request)

    async def classify(self, body: PoolingRequest, request: Request) -> Response:
        return await self._whole(Classify, body, request)

    async def score(self, body: ScoreRequest, request: Request) -> Response:
        return await self._whole(Score, body, request)

    async def rerank(self, body: RerankRequest, request: Request) -> Response:
        return await self._whole(Rerank, body, request)

    def render(self, body: ChatRequest) -> Response:
        with checking_request():
            return _json(render(self._served, body))

    def tokenize(self, body: TokenizeRequest) -> Response:
        with checking_request():
            return _json(tokenize(self._served, body))

    def detokenize(self, body: DetokenizeRequest) -> Response:
        with checking_request():
            return _json(detokenize(self._served, body))

    async def tokenizer_info(self) -> Json:
        intake = self._served.intake
        return intake.tokenizer.named | {"chat_template": intake.template.sources.get("default")}

    async def health(self) -> Response:
        self._handler.require_engine()
        return Response()

    async def metrics(self) -> Response:
        return Response(await self._engines.render_metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _answer(self, api: type[Generating], body: Generation, request: Request) -> Response:
        if body.seed in (None, -1) and (seed := request.headers.get(SEED_HEADER)):
            if not re.fullmatch("-?[0-9]{1,20}", seed):
                raise ApiError(400, f"{SEED_HEADER} must be an integer, got {seed[:40]!r}")
            body.seed = int(seed)
        if body.stream:
            events = await self._handler.stream(api, body, request.state.cleanup)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, 200, headers, "text/event-stream")
        return await self._whole(api, body, request)

    async def _whole(self, api: type[Api], body: Body, request: Request) -> Response:
        whole = await self._handler.whole(api, body, request.state.cleanup)
        return await asyncio.to_thread(_json, whole)

    def _count(self, body: EventRequest) -> int:
        with checking_request():
            turn = self._served.with_template(body.turn(), body)
            return self._served.intake_for(body.model).count_tokens(turn)


def create_app(handler: Handler) -> ASGIApp:
    routes, options = Routes(handler), handler.served.options
    errors: Any = {"default": {"description": "An error", "model": ErrorBody}}
    streams: Any = {200: {"content": {"text/event-stream": {}}}}
    app = FastAPI(title="samebits", version=VERSION, openapi_url=None, responses=errors)
    app.post("/v1/completions", responses=streams)(routes.completions)
    app.post("/v1/chat/completions", responses=streams)(routes.chat_completions)
    app.post("/v1/responses", responses=streams)(routes.responses)
    app.post("/v1/responses/input_tokens")(routes.count_response_tokens)
    app.post("/v1/messages", responses=streams)(routes.messages)
    app.post("/v1/messages/count_tokens")(routes.count_message_tokens)
    app.post("/inference/v1/generate", responses=streams)(routes.generate_tokens)
    app.post("/v1/embeddings")(routes.embeddings)
    app.post("/pooling")(routes.pooling)
    app.post("/classify")(routes.classify)
    for version in ("", "/v1"):
        app.post(f"{version}/score")(routes.score)
    for version in ("", "/v1", "/v2"):
        app.post(f"{version}/rerank")(routes.rerank)
    app.post("/v1/chat/completions/render")(routes.render)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/tokenizer_info")(routes.tokenizer_info)
    app.get("/health", response_class=Response)(routes.health)
    app.head("/health", include_in_schema=False)(routes.health)
    app.get("/metrics", response_class=PlainTextResponse)(routes.metrics)
    Description(handler, app).add_routes()
    if options.enable_updates:
        Admin(handler).add_routes(app)
    for kind in (*EXPECTED, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    guarded, origins = RequestMiddleware(app, options), options.allowed_origins
    return CORSMiddleware(guarded, origins, ["*"], ["*"]) if origins else guarded


def _json(value: Json) -> Response:
    return Response(encode_large(value), media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return explain(error).response(request.scope["path"])
    response = ApiError(error.status_code, error.detail).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response
