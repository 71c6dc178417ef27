"""Finds the model that an HTTP request asks for."""

from typing import Annotated

from fastapi import Depends, Request

from .handler import Handler
from .hosting.catalog import Catalog


def catalog_of(request: Request) -> Catalog:
    return request.app.state.catalog


async def handler_for(request: Request, name: str | None, changes: bool = False) -> Handler:
    """The handler of the named model, which stays loaded until the response has been sent."""
    catalog, report = catalog_of(request), request.state.report
    if name and catalog.owner_of(name):  # so that a failed load is reported under its model
        report.model = name
    handler = await catalog.handler_for(name, request.state.cleanup, changes)
    report.model = name or handler.served.names[0]
    return handler


async def _named_in_query(request: Request, model: str | None = None) -> Handler:
    return await handler_for(request, model)


Asked = Annotated[Handler, Depends(_named_in_query)]
