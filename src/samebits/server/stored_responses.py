"""The routes that read and delete a stored response."""

import hashlib
from typing import Annotated

from fastapi import FastAPI, Query, Response

from ..journal.stored import Store
from .api.encoding import json_response
from .api.responses.history import find, item_id
from .api.responses.pages import Page
from .errors import ApiError


class StoredResponses:
    def __init__(self, store: Store) -> None:
        self._store = store

    def add_routes(self, app: FastAPI) -> None:
        app.get("/v1/responses/{name}")(self.get_response)
        app.delete("/v1/responses/{name}")(self.delete_response)
        app.get("/v1/responses/{name}/input_items")(self.list_input_items)

    def get_response(self, name: str, stream: bool = False) -> Response:
        if stream:
            raise ApiError(400, "a stored response cannot be streamed again", "stream")
        response = find(self._store, "response", name)
        del response["input"]
        return json_response(response)

    def delete_response(self, name: str) -> Response:
        find(self._store, "response", name)
        self._store.put(name, {})
        return json_response({"id": name, "object": "response.deleted", "deleted": True})

    def list_input_items(self, name: str, page: Annotated[Page, Query()]) -> Response:
        items = [
            (item_id(item, hashlib.sha256(f"{name}/{index}".encode()).hexdigest()[:32]), item)
            for index, item in enumerate(find(self._store, "response", name)["input"])
        ]
        return json_response(page.of(items))
