"""What the server says of itself: its models, its version and its routes."""

import html
import time
from datetime import UTC, datetime

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse

from ..version import VERSION, VLLM_VERSION
from .api.encoding import Json
from .handler import Handler


class Description:
    def __init__(self, handler: Handler, app: FastAPI) -> None:
        self._handler, self._served, self._app = handler, handler.served, app
        self._created = int(time.time())

    def add_routes(self) -> None:
        self._app.get("/v1/models")(self.models)
        self._app.get("/v1/models/{name:path}")(self.model)
        self._app.get("/version")(self.version)
        self._app.get("/openapi.json", include_in_schema=False)(self.openapi)
        self._app.get("/docs", include_in_schema=False)(self.docs)

    async def models(self) -> Json:
        names = self._served.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": [await self.model(name) for name in names], **page}

    async def model(self, name: str) -> Json:
        """A model, with the fields of both OpenAI's API and Anthropic's."""
        served, info = self._served, self._served.intake.info
        self._handler.require_engine()
        served.check_name(name := name or served.names[0])
        return {
            "id": name,
            "object": "model",
            "type": "model",
            "display_name": name,
            "created": self._created,
            "created_at": datetime.fromtimestamp(self._created, UTC).isoformat(),
            "lifecycle": "active",
            "owned_by": "samebits",
            "parent": None if name in served.model_names else served.names[0],
            "max_model_len": info.max_model_len,
            "max_input_tokens": info.capacity,
            "max_tokens": info.capacity if info.generates else None,
            "tasks": self._tasks(),
            "input_modalities": ["text", "image"] if served.intake.prompts.images else ["text"],
        }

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

    def _tasks(self) -> list[str]:
        intake = self._served.intake
        pools, labels = not intake.info.pooling.modules.obstacle, intake.info.pooling.labels
        tasks = {
            "generate": intake.info.generates,
            "chat": intake.info.generates and intake.template.present,
            **{str(task): pools for task in intake.pooling.tasks},
            "rerank": pools and len(labels) <= 1 and intake.info.pooling.rows != "all",
        }
        return [task for task, is_offered in tasks.items() if is_offered]
