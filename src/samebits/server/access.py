"""Decides who may call the server: by API key, or without one, by the Host and Origin headers."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from .errors import ApiError
from .options import ServerOptions

OPEN_PATHS = {"/health", "/v1/models", "/metrics", "/version", "/docs", "/openapi.json"}


class Access:
    def __init__(self, options: ServerOptions) -> None:
        self._options, self._keys = options, options.all_keys() if options.keys() else []
        self._hosts = {_host_name(host) for host in (*options.allowed_hosts, options.host)}

    def check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if not self._keys:
            self._check_host(headers.get("host"), scope)
            self._check_origin(headers.get("origin"), headers.get("host"))
        elif scope["path"] not in OPEN_PATHS and not scope["path"].startswith("/v1/models/"):
            check_key(headers, self._keys, "API key")

    def _check_host(self, host: str | None, scope: Scope) -> None:
        """Refuse a foreign Host on loopback.

        A web page could point its own name at 127.0.0.1, and read the replies.
        """
        # Under `serve run` the options keep their default host, so the socket's address counts too.
        address = (scope.get("server") or ["localhost"])[0]
        is_private = _is_loopback(self._options.host) and _is_loopback(address)
        if not is_private or host is None or "*" in self._hosts:
            return
        if (name := _host_name(host)) not in self._hosts and not _is_loopback(name):
            raise ApiError(
                403,
                f"this server is for localhost, and the request is for {host[:200]!r}; name that "
                "host in --allowed-hosts, or set an API key",
            )

    def _check_origin(self, origin: str | None, host: str | None) -> None:
        """Refuse a foreign Origin.

        A web page can send a simple POST to any address, even if it cannot read the reply.
        """
        is_allowed = not {"*", origin}.isdisjoint(self._options.allowed_origins)
        if origin is not None and not is_allowed and origin.partition("://")[2] != host:
            raise ApiError(
                403,
                f"a web page at {origin[:200]!r} may not call this server; name it in "
                "--allowed-origins, or set an API key",
            )


def check_key(headers: Headers, keys: list[str], noun: str) -> None:
    pairs = ((x.encode("latin-1"), key.encode()) for x in offered_keys(headers) for key in keys)
    if not any(secrets.compare_digest(*pair) for pair in pairs):
        raise ApiError(401, f"the {noun} is missing or wrong")


def offered_keys(headers: Headers) -> list[str]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
    return list(filter(None, given))


def _host_name(host: str) -> str:
    """The name in a Host header, in lower case and without a port."""
    try:
        return (urlsplit(f"//{host}").hostname or host).removesuffix(".")
    except ValueError:
        return host


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
