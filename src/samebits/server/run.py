"""Starts the engine and the HTTP server, and ends both."""

import asyncio
import logging
import signal
import socket

import uvicorn

from ..config import EngineConfig
from ..journal.stored import Store
from ..util.process import shorten_pauses
from ..worker.client import DEAD
from ..worker.service import Service
from .app import create_app
from .handler import Handler
from .options import ServerOptions

log = logging.getLogger(__name__)


FAREWELL_SECONDS = 2  # time after the shutdown timeout for clients to read their errors


class _Server(uvicorn.Server):
    """A uvicorn server that answers the requests left at the shutdown timeout with an error, where
    uvicorn would drop them.
    """

    def __init__(self, handler: Handler) -> None:
        config = uvicorn.Config(
            create_app(handler), log_level="warning", lifespan="off", timeout_keep_alive=75
        )
        super().__init__(config)
        self._handler, self.shutdown_timeout = handler, handler.served.options.shutdown_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._handler.stop_at(asyncio.get_running_loop().time() + self.shutdown_timeout)
        self.config.timeout_graceful_shutdown = self.shutdown_timeout + FAREWELL_SECONDS
        await super().shutdown(sockets)


def serve(model: str, config: EngineConfig, options: ServerOptions) -> None:
    listener = bind(options.host, options.port)  # before loading, so a taken port shows at once
    options = options.named(model)
    with Service(model, config, options.served_model_name[0]) as service:
        handler = Handler.of(service, options, options.max_num_queued_reqs)
        handler.served.store = Store(service.recorder)
        server = _Server(handler)
        # uvicorn drains on these signals and then raises them again, when nothing is left to do.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))

        def on_death() -> None:
            server.should_exit, server.shutdown_timeout = True, 3

        async def run() -> None:
            service.engine.listen(on_death)
            listener.listen(server.config.backlog)
            announce(model, *listener.getsockname()[:2])
            await server.serve([listener])

        shorten_pauses()
        asyncio.run(run())
        if not service.engine.alive:
            raise OSError(DEAD)


def announce(model: str, host: str, port: int) -> None:
    log.info("Serving %s at http://%s:%d", model, f"[{host}]" if ":" in host else host, port)


def bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener
