"""The stored items that a Responses body refers to: an earlier response's, or a conversation's."""

import uuid
from collections.abc import Collection, Iterable, Iterator

from ....journal.stored import Kind, Store
from ...errors import ApiError
from ..encoding import Json
from ..events import within_limits
from .items import Item

NO_STORE = "a batch stores nothing, so send the whole history in input"
GONE = "it is unknown, was not stored, or has been deleted or evicted"


def find(store: Store | None, kind: Kind, name: str, param: str | None = None) -> Json:
    if not store:
        raise ValueError(f"{param} cannot be read: {NO_STORE}")
    if (value := store.get(kind, name)) is None:
        message = f"there is no {kind} {name[:200]!r}: {GONE}"
        if param == "previous_response_id":  # as OpenAI's server answers
            raise ApiError(400, message, param, "previous_response_not_found")
        raise ApiError(404, message, param)
    return dict(value)


def earlier_items(
    store: Store | None, response: str | None, conversation: str | None
) -> list[Json]:
    if response and conversation:
        raise ValueError("give previous_response_id or conversation, not both")
    if response:
        previous = find(store, "response", response, "previous_response_id")
        return [*previous["input"], *previous["output"]]
    if conversation:
        return [
            item for _, item in find(store, "conversation", conversation, "conversation")["items"]
        ]
    return []


def resolved(store: Store | None, items: Iterable[Item]) -> Iterator[Json]:
    """The items, with the stored item in place of each reference."""
    for item in items:
        if item.kind == "item_reference":
            yield find(store, "item", str(item.id), "an item_reference")
        else:
            yield item.model_dump(exclude_unset=True, warnings=False)


def extend_conversation(
    store: Store, name: str, items: list[Json], keys: Collection[str]
) -> list[tuple[str, Json]]:
    """Append items to a conversation, and return each with its id."""
    added = [(item_id(item, uuid.uuid4().hex), item) for item in items]
    with store.lock:
        conversation = find(store, "conversation", name)
        conversation["items"] += added
        within_limits(item for _, item in conversation["items"])
        store.put(name, {(name, "conversation"): conversation}, keys)
    return added


def item_id(item: Json, suffix: str) -> str:
    """The item's own id, or a new one with this suffix."""
    if isinstance(own := item.get("id"), str) and own:
        return own
    return f"{'msg' if item.get('type') in (None, 'message') else 'item'}_{suffix}"
