"""The server's own flags."""

import os
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

from annotated_types import Interval

from ..util.fields import Count, PositiveInt, check_fields
from ..util.logs import LogFormat


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Interval(ge=0, le=65535)] = 8000
    """The port to listen on; 0 picks a free one."""
    uds: str | None = None
    """A Unix socket to listen on, in place of the host and the port."""
    ssl_certfile: str | None = None
    """A certificate in PEM, with which the server speaks HTTPS."""
    ssl_keyfile: str | None = None
    """The certificate's private key, unless the certificate's file holds it."""
    ssl_ca_certs: str | None = None
    """The authorities whose client certificates are trusted."""
    ssl_cert_reqs: Literal[0, 1, 2] = 0
    """Whether a client's certificate is ignored (0), optional (1) or required (2)."""
    ssl_ciphers: str | None = None
    """The ciphers for TLS 1.2, in OpenSSL's notation."""
    api_key: list[str] = field(default_factory=list)
    """Keys that clients must send. Default: SAMEBITS_API_KEY or VLLM_API_KEY."""
    admin_api_key: list[str] = field(default_factory=list)
    """Keys that alone open the routes of --enable-updates. Default: SAMEBITS_ADMIN_API_KEY."""
    served_model_name: list[str] = field(default_factory=list)
    """Names that requests may use for the model. Default: MODEL."""
    allowed_origins: list[str] = field(default_factory=list)
    """Web origins that may call the server. Default: none."""
    allowed_hosts: list[str] = field(default_factory=list)
    """Host names besides localhost that a server on loopback with no key answers to, or "*"."""
    root_path: str = ""
    """The path prefix under which a proxy shows the server."""
    trust_request_chat_template: bool = False
    """Let a request bring its own chat template, which runs in the server's process."""
    max_num_queued_reqs: PositiveInt = 1024
    """Prompts that may be open, waiting or running. Beyond it the answer is 503."""
    enable_updates: bool = False
    """Let clients update the weights, pause, sleep and load adapters."""
    shutdown_timeout: Count = 30
    """Seconds that open requests get to finish after SIGTERM or Ctrl-C."""
    enable_force_include_usage: bool = False
    """Put usage in every chunk of a stream, whatever the request's stream_options say."""
    log_format: LogFormat = "text"
    """`json` writes each line of the log as a JSON object."""
    enable_log_requests: bool = True
    """Log a line for each request. It never holds a prompt or an answer."""
    disable_access_log_for_endpoints: str = "/health,/metrics"
    """Routes that get no line in the log, with commas between them."""
    otlp_traces_endpoint: str | None = None
    """An OpenTelemetry collector that gets a span for each request."""

    def __post_init__(self) -> None:
        check_fields(self)
        if "" in self.api_key + self.admin_api_key:
            raise ValueError("api_key and admin_api_key must not be empty")
        tls = ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
        if not self.ssl_certfile and (given := [name for name in tls if getattr(self, name)]):
            raise ValueError(f"{given[0]} needs ssl_certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ValueError("ssl_cert_reqs needs ssl_ca_certs")

    def named(self, model: str) -> Self:
        """A copy of the options in which the served name defaults to the model's own name."""
        return replace(self, served_model_name=self.served_model_name or [model])

    def keys(self) -> list[str]:
        found = os.environ.get("SAMEBITS_API_KEY") or os.environ.get("VLLM_API_KEY")
        return self.api_key or ([found] if found else [])

    def admin_keys(self) -> list[str]:
        """The keys for the admin's routes. Without any of their own, they take the API keys."""
        found = os.environ.get("SAMEBITS_ADMIN_API_KEY")
        return self.admin_api_key or ([found] if found else self.keys())

    def all_keys(self) -> list[str]:
        return list(dict.fromkeys(self.keys() + self.admin_keys()))
