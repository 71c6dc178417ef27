"""What every HTTP request passes first: access and size checks, and a watch for disconnects."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import Access
from .errors import EXPECTED, ApiError, checking_request, explain
from .limits import MAX_BODY_BYTES, check_shape, may_break_limits
from .observing.report import ABORTED
from .options import ServerOptions
from .uploads import ADAPTER_PATH, WEIGHTS_PATH

LARGE_BODY = 1 << 18
LARGE_BYTES_A_SECOND = 16 << 20


class RequestMiddleware:
    """Guards each request.

    A handler is cancelled when its client leaves, and `state.cleanup` always runs after it.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._access = app, Access(options)
        self._prefix = f"/{options.root_path.strip('/')}".rstrip("/")
        self._turn = asyncio.Lock()
        self._streamed_paths = (WEIGHTS_PATH, ADAPTER_PATH) if options.enable_updates else ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["path"] = self._route_path(scope["path"])
        with contextlib.ExitStack() as cleanup:
            scope["state"] |= {"cleanup": cleanup, "prefix": self._prefix}
            await self._guard(scope, receive, send)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check(scope)
            if scope["path"] in self._streamed_paths:  # the route reads the body, and limits it
                return await self._app(scope, receive, send)
            body = await _read_body(scope, receive)
            await self._admit(body)
        except EXPECTED as error:
            return await explain(error).response(scope["path"])(scope, receive, send)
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

        handler = asyncio.ensure_future(self._app(scope, replay.get, sending))
        scope["state"]["cleanup"].callback(asyncio.create_task(watch()).cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await handler

    async def _admit(self, body: bytes) -> None:
        """Delay a large body.

        Parsing blocks the event loop, so large bodies are spaced out to let streams go on.
        """
        if len(body) > LARGE_BODY:
            await self._turn.acquire()
            loop = asyncio.get_running_loop()
            loop.call_later(len(body) / LARGE_BYTES_A_SECOND, self._turn.release)
        if may_break_limits(body):
            with checking_request():
                await asyncio.to_thread(check_shape, body)

    def _route_path(self, path: str) -> str:
        """The path without a prefix that a proxy has left on it, and without a trailing slash.
        A redirect would lose a prefix that the server does not know.
        """
        if path.startswith(f"{self._prefix}/"):
            path = path.removeprefix(self._prefix)
        return path.rstrip("/") or "/"


async def _read_body(scope: Scope, receive: Receive) -> bytes:
    body, more = bytearray(), True
    declared = int(Headers(scope=scope).get("content-length", 0))
    while more and max(declared, len(body)) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ApiError(ABORTED, "the client left before the body was complete")
        body += message.get("body", b"")
        more = message.get("more_body", False)
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    return bytes(body)
