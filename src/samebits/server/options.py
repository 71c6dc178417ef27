"""The server's own flags."""

import os
from dataclasses import dataclass, field, replace
from typing import Annotated, Self

from annotated_types import Interval

from ..util.fields import Count, PositiveInt, check_fields


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Interval(ge=0, le=65535)] = 8000
    """The port to listen on; 0 picks a free one."""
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

    def __post_init__(self) -> None:
        check_fields(self)
        if "" in self.api_key + self.admin_api_key:
            raise ValueError("api_key and admin_api_key must not be empty")

    def named(self, model: str) -> Self:
        """These options, with the model's own name as the served name if none is given."""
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
