"""The routes."""

import asyncio
import time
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
from .api.common import Api, Generating, Served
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
from .api.tokens import Tokens, TokensRequest
from .errors import EXPECTED, ApiError, ErrorBody, checking_request, explain
from .handler import Engines, Handler
from .middleware import RequestMiddleware
from .options import ServerOptions


class Routes:
    """Probes are coroutines that never wait; anything slow runs on a thread."""

    def __init__(self, handler: Handler) -> None:
        self._handler, self._served, self._engines = handler, handler.served, handler.engines
        self._created = int(time.time())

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

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(name) for name in self._served.names]}

    async def model(self, name: str) -> Json:
        self._require_engine()
        self._served.check_name(name)
        return {
            "id": name or self._served.names[0],
            "object": "model",
            "created": self._created,
            "owned_by": "samebits",
            "parent": None if name in ("", *self._served.model_names) else self._served.names[0],
            "max_model_len": self._served.intake.info.max_model_len,
        }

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
        self._require_engine()
        return Response()

    async def version(self) -> Json:
        return {"version": VERSION}

    async def metrics(self) -> Response:
        return Response(await self._engines.render_metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _answer(self, api: type[Generating], body: Generation, request: Request) -> Response:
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
            return self._served.intake_for(body.model).count_tokens(body.turn())

    def _require_engine(self) -> None:
        if outage := self._engines.outage:
            raise ApiError(503, outage)


def create_app(served: Served, engines: Engines, options: ServerOptions) -> ASGIApp:
    handler = Handler(served, engines, options.max_num_queued_reqs)
    routes = Routes(handler)
    errors: Any = {"default": {"description": "An error", "model": ErrorBody}}
    streams: Any = {200: {"content": {"text/event-stream": {}}}}
    app = FastAPI(title="samebits", version=VERSION, redoc_url=None, responses=errors)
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
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/tokenizer_info")(routes.tokenizer_info)
    app.get("/health", response_class=Response)(routes.health)
    app.get("/version")(routes.version)
    app.get("/metrics", response_class=PlainTextResponse)(routes.metrics)
    if options.enable_updates:
        Admin(handler).add_routes(app)
    for kind in (*EXPECTED, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    guarded, origins = RequestMiddleware(app, options.keys()), options.allowed_origins
    return CORSMiddleware(guarded, origins, ["*"], ["*"]) if origins else guarded


def _json(value: Json) -> Response:
    return Response(encode_large(value), media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return explain(error).response(request.url.path)
    response = ApiError(error.status_code, error.detail).response(request.url.path)
    response.headers.update(error.headers or {})
    return response
