"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..engine.intake import Order, encode_prompt
from ..util import checks
from ..version import VERSION
from ..worker.messages import Delta
from .api.bodies import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from .api.chat import Chat
from .api.common import Exchange, Json, Served, encode
from .api.completions import Completion
from .errors import ApiError, ErrorBody
from .middleware import Gate
from .options import ServerOptions


class Engines(Protocol):
    """What stands behind the routes: one engine process, or a cluster."""

    async def submit(
        self, job: str, orders: list[Order], arrived: float
    ) -> AsyncIterator[list[Delta]]:
        """Returns once every order is accepted. The caller must `release` the job."""

    def release(self, job: str) -> None:
        """Abort whatever is left of a job."""

    def require(self) -> None:
        """Raise a 503 unless an engine is up."""

    async def render_metrics(self) -> bytes: ...


class Routes:
    """Probes are coroutines that never wait; anything slow runs on a thread."""

    def __init__(self, served: Served, engines: Engines, max_queued: int) -> None:
        self._served, self._engines = served, engines
        self._max_queued, self._queued = max_queued, 0
        self._created = int(time.time())

    async def completions(self, body: CompletionRequest, request: Request) -> Response:
        return await self._answer(Completion, body, request)

    async def chat_completions(self, body: ChatRequest, request: Request) -> Response:
        return await self._answer(Chat, body, request)

    async def models(self) -> Json:
        self._engines.require()
        details = {"object": "model", "created": self._created, "owned_by": "samebits"}
        details["max_model_len"] = self._served.info.max_model_len
        return {"object": "list", "data": [{"id": name} | details for name in self._served.names]}

    def tokenize(self, body: TokenizeRequest) -> Response:
        self._check_model(body.model)
        served, text = self._served, body.prompt
        if (text is None) == (body.messages is None):
            raise ValueError("give either prompt or messages")
        if text is None:
            messages = [message.model_dump(warnings=False) for message in body.messages or ()]
            text = served.template.render(messages, body.tools, body.template_variables())
        specials = (
            body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        )
        tokens = encode_prompt(served.info, served.tokenizer, text, specials)
        return _json(
            {"tokens": tokens, "count": len(tokens), "max_model_len": served.info.max_model_len}
        )

    def detokenize(self, body: DetokenizeRequest) -> Response:
        self._check_model(body.model)
        checks.integer("the number of tokens", len(checks.items("tokens", body.tokens)), 0, 2**20)
        tokens = checks.token_ids("tokens", body.tokens, self._served.info.vocab)
        return _json({"prompt": self._served.tokenizer.decode(tokens)})

    async def tokenizer_info(self) -> Json:
        served = self._served
        return served.tokenizer.named | {"chat_template": served.template.sources.get("default")}

    async def health(self) -> Response:
        self._engines.require()
        return Response()

    async def version(self) -> Json:
        return {"version": VERSION}

    async def metrics(self) -> Response:
        return Response(await self._engines.render_metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _answer(
        self, kind: Callable[[Served, Any], Exchange], body: Any, request: Request
    ) -> Response:
        arrived, cleanup = time.monotonic(), request.state.cleanup
        self._check_model(body.model)
        if self._queued >= self._max_queued:
            raise ApiError(503, f"the server is at its limit of {self._max_queued} open requests")
        self._hold(1, cleanup)
        exchange = await asyncio.to_thread(kind, self._served, body)
        self._hold(len(exchange.orders) - 1, cleanup)
        cleanup.callback(self._engines.release, exchange.id)
        deltas = _one_by_one(await self._engines.submit(exchange.id, exchange.orders, arrived))
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(exchange.stream(deltas), 200, headers, "text/event-stream")
        everything = [delta async for delta in deltas]
        return await asyncio.to_thread(lambda: _json(exchange.whole(everything)))

    def _hold(self, places: int, cleanup: Any) -> None:
        def give_back() -> None:
            self._queued -= places

        self._queued += places
        cleanup.callback(give_back)

    def _check_model(self, name: str | None) -> None:
        if name and name not in self._served.names:
            served = ", ".join(self._served.names)
            raise ApiError(
                404, f"the model {name[:200]!r} does not exist; this server has {served}", "model"
            )


def create_app(served: Served, engines: Engines, options: ServerOptions) -> ASGIApp:
    routes = Routes(served, engines, options.max_num_queued_reqs)
    errors: Any = {"default": {"description": "An error", "model": ErrorBody}}
    streams: Any = {200: {"content": {"text/event-stream": {}}}}
    app = FastAPI(title="samebits", version=VERSION, redoc_url=None, responses=errors)
    app.post("/v1/completions", responses=streams)(routes.completions)
    app.post("/v1/chat/completions", responses=streams)(routes.chat_completions)
    app.get("/v1/models")(routes.models)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/tokenizer_info")(routes.tokenizer_info)
    app.get("/health", response_class=Response)(routes.health)
    app.get("/version")(routes.version)
    app.get("/metrics", response_class=PlainTextResponse)(routes.metrics)
    for kind in (ApiError, ValueError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    gated, origins = Gate(app, options.keys()), options.allowed_origins
    return CORSMiddleware(gated, origins, ["*"], ["*"]) if origins else gated


async def _one_by_one(batches: AsyncIterator[list[Delta]]) -> AsyncIterator[Delta]:
    async for batch in batches:
        for delta in batch:
            if delta.finish_reason == "error":
                raise ApiError(400, str(delta.stop_reason))
            yield delta


def _json(value: Json) -> Response:
    return Response(encode(value), media_type="application/json")


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"][1:]))
        if problem["type"] == "json_invalid":
            error = ApiError(400, f"the body is not valid JSON at character {where}")
        elif not where and problem["type"] != "value_error":
            error = ApiError(400, "the body must be a JSON object, sent as application/json")
        else:
            message = problem["msg"].removeprefix("Value error, ")
            error = ApiError(400, f"{where}: {message}" if where else message, where or None)
    elif isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    elif isinstance(error, ValueError):
        error = ApiError(400, str(error))
    return (error if isinstance(error, ApiError) else ApiError(500, "internal error")).response()
