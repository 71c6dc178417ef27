"""Opens the server's socket. This needs no slow import, so the port opens at once."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from pathlib import Path

from .options import ServerOptions

log = logging.getLogger(__name__)

BACKLOG = 2048


@contextlib.contextmanager
def listening(options: ServerOptions) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as cleanup:
        if options.uds:
            listener = cleanup.enter_context(_bind_file(path := Path(options.uds).expanduser()))
            cleanup.callback(path.unlink, missing_ok=True)
        else:
            listener = cleanup.enter_context(bind(options.host, options.port))
        listener.listen(BACKLOG)
        yield listener


def bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


def url_of(listener: socket.socket, options: ServerOptions) -> str:
    if options.uds:
        return f"unix:{listener.getsockname()}"
    host, port, *_ = listener.getsockname()
    return http_url(host, port, is_secure=bool(options.ssl_certfile))


def http_url(host: str, port: int, is_secure: bool = False) -> str:
    return f"{'https' if is_secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def announce(what: str, url: str) -> None:
    log.info("Serving %s at %s", what, url)


def _bind_file(path: Path) -> socket.socket:
    """Bind a Unix socket, in place of any that a killed server has left."""
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(BlockingIOError):
                try:
                    probe.connect(str(path))
                except ConnectionRefusedError:
                    path.unlink()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
    except OSError as error:
        raise ValueError(f"cannot listen on {path}: {error.strerror or error}") from None
    return listener
