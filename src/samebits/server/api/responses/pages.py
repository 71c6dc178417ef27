"""Stored items as the API lists them: whole, with ids, and a page at a time."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ...errors import ApiError
from ..encoding import Json


class Page(BaseModel):
    """The query of a list."""

    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"

    def of(self, items: list[tuple[str, Json]]) -> Json:
        if self.order == "desc":
            items = items[::-1]
        if self.after is not None:
            items = items[index_of(self.after, items, "after") + 1 :]
        return listed(items[: self.limit], has_more=len(items) > self.limit)


def index_of(name: str, items: list[tuple[str, Json]], param: str | None = None) -> int:
    ids = [item_id for item_id, _ in items]
    if name not in ids:
        raise ApiError(404, f"there is no item {name[:200]!r} here", param)
    return ids.index(name)


def listed(items: list[tuple[str, Json]], has_more: bool = False) -> Json:
    first, last = (items[0][0], items[-1][0]) if items else (None, None)
    page = {"object": "list", "data": [shown(*pair) for pair in items]}
    return page | {"first_id": first, "last_id": last, "has_more": has_more}


def shown(item_id: str, item: Json) -> Json:
    """An item with the fields that a client may leave out of an input."""
    item = item | {"id": item_id, "type": item.get("type") or "message"}
    if item["type"] == "message" and isinstance(text := item.get("content") or "", str):
        part: Json = {"type": "input_text", "text": text}
        if item["role"] == "assistant":
            part |= {"type": "output_text", "annotations": []}
        item["content"] = [part]
    return {"status": "completed"} | item
