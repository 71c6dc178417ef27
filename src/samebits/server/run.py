"""Starts the engine and the HTTP server, and ends both."""

import asyncio
import logging
import signal
import socket

import uvicorn

from ..config import EngineConfig
from ..util.process import shorten_pauses
from ..worker.client import DEAD
from .app import create_app
from .options import ServerOptions
from .service import Service

log = logging.getLogger(__name__)


def serve(model: str, config: EngineConfig, options: ServerOptions) -> None:
    listener = bind(options.host, options.port)  # before loading, so a taken port shows at once
    with Service(model, config, options) as service:
        app = create_app(service.served, service.engine, options)
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="warning", lifespan="off", timeout_keep_alive=75)
        )
        server.config.timeout_graceful_shutdown = options.shutdown_timeout
        # uvicorn drains on these and then raises them again, by which time they are dealt with.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))

        def on_death() -> None:
            server.should_exit, server.config.timeout_graceful_shutdown = True, 5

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
