"""What every HTTP request passes first: the key, the size limits, and a watch for disconnects."""

import asyncio
import contextlib
import secrets

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
OPEN_PATHS = {"/health", "/v1/models", "/metrics", "/version", "/docs", "/openapi.json"}


class Gate:
    """A handler is cancelled when its client leaves, and `state.cleanup` always runs after it."""

    def __init__(self, app: ASGIApp, api_keys: list[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._authorise(scope)
            body = await _read_body(scope, receive)
        except ApiError as error:
            return await error.response()(scope, receive, send)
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
    may_nest = body.count(b"[") + body.count(b"{") > MAX_NESTING
    if may_nest and await asyncio.to_thread(_nesting, body) > MAX_NESTING:
        raise ApiError(400, f"the body is nested deeper than the limit of {MAX_NESTING} levels")
    return bytes(body)


def _nesting(body: bytearray) -> int:
    """Measured before parsing, which recurses."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(
        unescaped.translate(None, bytes(set(range(256)) - set(b'"[]{}'))), np.uint8
    )
    quoted = np.logical_xor.accumulate(marks == ord('"'))
    steps = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
    return int(np.cumsum(steps[~quoted], dtype=np.int32).max(initial=0))
