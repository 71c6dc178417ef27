"""What the server says of itself: its health, metrics, models, version and routes."""

import asyncio
import html
import time
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ..version import VERSION, VLLM_VERSION
from .api.encoding import Json
from .errors import ApiError, unknown_model
from .hosting.catalog import Card, Catalog
from .observing.metrics import HttpMetrics


class Description:
    def __init__(self, catalog: Catalog, metrics: HttpMetrics, app: FastAPI) -> None:
        self._catalog, self._metrics, self._app = catalog, metrics, app
        self._created = int(time.time())

    def add_routes(self) -> None:
        self._app.get("/health")(self.health)
        self._app.head("/health", include_in_schema=False)(self.health)
        self._app.get("/metrics", response_class=PlainTextResponse)(self.metrics)
        self._app.get("/v1/models")(self.models)
        self._app.get("/v1/models/{name:path}")(self.model)
        self._app.get("/version")(self.version)
        self._app.get("/openapi.json", include_in_schema=False)(self.openapi)
        self._app.get("/docs", include_in_schema=False)(self.docs)

    async def health(self) -> Response:
        """Whether the server is loading, ready or draining. Only ready is a 200."""
        if outage := self._catalog.outage:
            raise ApiError(503, outage)
        status = self._catalog.status
        return JSONResponse({"status": status}, 200 if status == "ready" else 503)

    async def metrics(self) -> Response:
        page = await asyncio.to_thread(self._metrics.render, await self._catalog.collect_metrics())
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def models(self) -> Json:
        cards = await self._catalog.cards()
        page = {"has_more": False, "first_id": cards[0].name, "last_id": cards[-1].name}
        return {"object": "list", "data": list(map(self._describe, cards)), **page}

    async def model(self, name: str) -> Json:
        cards = {card.name: card for card in await self._catalog.cards()}
        if name not in cards:
            raise unknown_model(name, list(cards))
        return self._describe(cards[name])

    async def version(self) -> Json:
        """The versions.

        `version` names the vLLM release that is followed, since trainers choose features by it.
        """
        return {"version": VLLM_VERSION, "samebits": VERSION}

    def openapi(self, request: Request) -> Json:
        prefix = request.headers.get("x-forwarded-prefix", "").rstrip("/")
        is_path = prefix.startswith("/") and not prefix.startswith("//")
        prefix = prefix if is_path else request.state.prefix
        return self._app.openapi() | ({"servers": [{"url": prefix}]} if prefix else {})

    def docs(self, request: Request) -> HTMLResponse:
        """A list of the routes. It loads nothing, so it works offline and under any prefix."""
        schema = self.openapi(request)
        link = "".join(f"{server['url']}/" for server in schema.get("servers", ())) + "openapi.json"
        routes = (
            f"{x.upper()} {path}" for path, methods in schema["paths"].items() for x in methods
        )
        items = "".join(f"<li><code>{html.escape(route)}</code>" for route in routes)
        return HTMLResponse(
            f"<!doctype html><title>samebits</title><h1>samebits {VERSION}</h1><p>Every field is "
            f'described in <a href="{html.escape(link)}">openapi.json</a>.<ul>{items}</ul>'
        )

    def _describe(self, card: Card) -> Json:
        """A model, with the fields of both OpenAI's API and Anthropic's."""
        abilities = card.abilities
        return {
            "id": card.name,
            "object": "model",
            "type": "model",
            "display_name": card.name,
            "created": self._created,
            "created_at": datetime.fromtimestamp(self._created, UTC).isoformat(),
            "lifecycle": "active",
            "owned_by": "samebits",
            "parent": card.parent,
            "loaded": card.is_loaded,
            "max_model_len": abilities.max_model_len,
            "max_input_tokens": abilities.capacity,
            "max_tokens": abilities.capacity if abilities.generates else None,
            "tasks": abilities.tasks,
            "input_modalities": ["text", "image"] if abilities.takes_images else ["text"],
        }
