"""/v1/conversations: lists of items that responses read and extend."""

import time
import uuid
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from pydantic import Field

from ..journal.stored import Store
from .api.bodies import Body
from .api.encoding import Json, json_response
from .api.events import within_limits
from .api.responses.history import extend_conversation, find, resolved
from .api.responses.items import Item, add_item
from .api.responses.pages import Page, index_of, listed, shown
from .errors import checking_request
from .limits import MAX_MESSAGES
from .options import ServerOptions
from .recording import Caller

Items = Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class NewConversation(Body):
    items: Items | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None


class NewMetadata(Body):
    metadata: dict[str, Any] | None


class NewItems(Body):
    items: Items


class Conversations:
    def __init__(self, store: Store, options: ServerOptions) -> None:
        self._store, self._options = store, options

    def add_routes(self, app: FastAPI) -> None:
        app.post("/v1/conversations")(self.create_conversation)
        app.get(one := "/v1/conversations/{name}")(self.get_conversation)
        app.post(one)(self.update_conversation)
        app.delete(one)(self.delete_conversation)
        app.get(f"{one}/items")(self.list_items)
        app.post(f"{one}/items")(self.add_items)
        app.get(one + "/items/{item}")(self.get_item)
        app.delete(one + "/items/{item}")(self.delete_item)

    def create_conversation(self, body: NewConversation, request: Request) -> Response:
        items, name = self._checked(body.items or []), f"conv_{uuid.uuid4().hex}"
        conversation = {"id": name, "object": "conversation", "created_at": int(time.time())}
        conversation |= {"metadata": body.metadata or {}, "items": []}
        self._put(conversation, request)
        extend_conversation(self._store, name, items, self._keys(request))
        return _described(conversation)

    def get_conversation(self, name: str) -> Response:
        return _described(self._find(name))

    def update_conversation(self, name: str, body: NewMetadata, request: Request) -> Response:
        with self._store.lock:
            self._put(conversation := self._find(name) | {"metadata": body.metadata or {}}, request)
        return _described(conversation)

    def delete_conversation(self, name: str) -> Response:
        self._find(name)
        self._store.put(name, {})
        return json_response({"id": name, "object": "conversation.deleted", "deleted": True})

    def list_items(self, name: str, page: Annotated[Page, Query()]) -> Response:
        return json_response(page.of(self._find(name)["items"]))

    def add_items(self, name: str, body: NewItems, request: Request) -> Response:
        items = self._checked(body.items)
        with checking_request():
            return json_response(
                listed(extend_conversation(self._store, name, items, self._keys(request)))
            )

    def get_item(self, name: str, item: str) -> Response:
        items = self._find(name)["items"]
        return json_response(shown(*items[index_of(item, items)]))

    def delete_item(self, name: str, item: str, request: Request) -> Response:
        with self._store.lock:
            conversation = self._find(name)
            del conversation["items"][index_of(item, conversation["items"])]
            self._put(conversation, request)
        return _described(conversation)

    def _checked(self, items: list[Item]) -> list[Json]:
        """The items, unless one of them would spoil every later response."""
        with checking_request():
            found = within_limits(resolved(self._store, items))
            for item in found:
                add_item([], Item.model_validate(item))
        return found

    def _find(self, name: str) -> Json:
        return find(self._store, "conversation", name)

    def _put(self, conversation: Json, request: Request) -> None:
        name = conversation["id"]
        self._store.put(name, {(name, "conversation"): conversation}, self._keys(request))

    def _keys(self, request: Request) -> tuple[str, ...]:
        return Caller.of(request.headers, self._options.all_keys()).keys


def _described(conversation: Json) -> Response:
    return json_response({name: value for name, value in conversation.items() if name != "items"})
