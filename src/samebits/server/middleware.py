"""What every HTTP request passes first: the key, the size limits, and a watch for disconnects."""

import asyncio
import contextlib
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .api.bodies import MAX_BODY_BYTES, check_nesting, may_nest_deeply
from .errors import ApiError, explain

OPEN_PATHS = {"/health", "/v1/models", "/metrics", "/version", "/docs", "/openapi.json"}


class RequestMiddleware:
    """A handler is cancelled when its client leaves, and `state.cleanup` always runs after it."""

    def __init__(self, app: ASGIApp, api_keys: list[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._authorise(scope)
            body = await _read_body(scope, receive)
        except (ApiError, ValueError) as error:
            return await explain(error).response()(scope, receive, send)
        replay = asyncio.Queue[Message]()
        replay.put_nowait({"type": "http.request", "body": body})
        answered = False

        async def sending(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def watch() -> None:
            await receive()  # after the body, only a disconnect can come
            if not answered:
                handler.cancel()

        with contextlib.ExitStack() as cleanup:
            scope["state"] = scope.get("state", {}) | {"cleanup": cleanup}
            handler = asyncio.ensure_future(self._app(scope, replay.get, sending))
            cleanup.callback(asyncio.create_task(watch()).cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await handler

    def _authorise(self, scope: Scope) -> None:
        if self._keys and scope["path"] not in OPEN_PATHS:
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            known = any(secrets.compare_digest(given.encode("latin-1"), key) for key in self._keys)
            if scheme.lower() != "bearer" or not known:
                raise ApiError(401, "the API key is missing or wrong")


async def _read_body(scope: Scope, receive: Receive) -> bytes:
    body, more = bytearray(), True
    declared = int(Headers(scope=scope).get("content-length", 0))
    while more and max(declared, len(body)) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ApiError(400, "the client left before the body was complete")
        body += message.get("body", b"")
        more = message.get("more_body", False)
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if may_nest_deeply(body):
        await asyncio.to_thread(check_nesting, body)
    return bytes(body)
