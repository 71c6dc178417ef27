"""Runs the HTTP server while its models load and answer, and ends both."""

import asyncio
import contextlib
import logging
import signal
import socket

import uvicorn

from .app import create_app
from .hosting.catalog import Catalog
from .listening import announce, url_of

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 2  # time after the shutdown timeout for clients to read their errors
FAULT_SECONDS = 3  # the shutdown timeout after a fault


class _Server(uvicorn.Server):
    """A uvicorn server that keeps its port open while it drains.

    It answers the requests left at the shutdown timeout with an error, where uvicorn would drop
    them.
    """

    def __init__(self, catalog: Catalog) -> None:
        options = catalog.options
        tls = {name: x for name, x in vars(options).items() if name.startswith("ssl_") and x}
        config = uvicorn.Config(
            create_app(catalog),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=FAREWELL_SECONDS,
            **tls,
        )
        try:
            config.load()
        except OSError as error:  # ssl's errors name no file
            files = ", ".join(str(tls[x]) for x in tls if x.endswith(("file", "certs")))
            raise ValueError(f"cannot set up TLS from {files}: {error}") from None
        super().__init__(config)
        self._catalog, self.shutdown_timeout = catalog, options.shutdown_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = self._catalog.drain(self.shutdown_timeout)
        clock = asyncio.get_running_loop().time
        while self._catalog.open_requests and clock() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        await super().shutdown(sockets)


def serve(catalog: Catalog, listener: socket.socket, what: str) -> None:
    """Serve until a signal comes, or until the catalog fails. `what` names the models."""
    server, url = _Server(catalog), url_of(listener, catalog.options)
    # uvicorn drains on these signals and then raises them again, when nothing is left to do.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))

    def stop_after_fault(_: object) -> None:
        server.should_exit, server.shutdown_timeout = True, FAULT_SECONDS

    async def run() -> None:
        hosting = asyncio.create_task(catalog.run(lambda: announce(what, url)))
        hosting.add_done_callback(stop_after_fault)
        await server.serve([listener])
        if hosting.done():
            hosting.result()

    log.info("Listening at %s", url)
    with contextlib.closing(catalog):
        asyncio.run(run())
