"""Puts the routes and the middleware together."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from ..version import VERSION
from . import admin
from .answering import answering_routes
from .conversations import Conversations
from .description import Description
from .errors import EXPECTED, ApiError, ErrorBody, explain
from .hosting.catalog import Catalog
from .middleware import RequestMiddleware
from .observing.metrics import HttpMetrics
from .observing.middleware import ID_HEADERS, Observer
from .stored_responses import StoredResponses


def create_app(catalog: Catalog) -> ASGIApp:
    options, metrics = catalog.options, HttpMetrics()
    errors: Any = {"default": {"description": "An error", "model": ErrorBody}}
    app = FastAPI(title="samebits", version=VERSION, openapi_url=None, responses=errors)
    app.state.catalog = catalog
    routers = [answering_routes(), *([admin.commands, admin.probes] * options.enable_updates)]
    for router in routers:
        app.include_router(router)
    Description(catalog, metrics, app).add_routes()
    StoredResponses(catalog.store).add_routes(app)
    Conversations(catalog.store, options).add_routes(app)
    for kind in (*EXPECTED, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    paths = {getattr(route, "path", "") for x in (app.router, *routers) for route in x.routes}
    guarded = Observer(RequestMiddleware(app, options), options, metrics, partial(_route_of, paths))
    if origins := options.allowed_origins:
        return CORSMiddleware(guarded, origins, ["*"], ["*"], expose_headers=ID_HEADERS)
    return guarded


def _route_of(paths: set[str], scope: Scope) -> str:
    """The pattern of a request's route. A request that was refused early has matched no route."""
    return scope["path"] if scope["path"] in paths else getattr(scope.get("route"), "path", "other")


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return explain(error).response(request.scope["path"])
    response = ApiError(error.status_code, error.detail).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response
