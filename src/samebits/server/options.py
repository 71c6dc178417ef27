"""The server's own flags."""

import os
from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Interval

from ..util.fields import Count, PositiveInt, check_fields


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Interval(ge=0, le=65535)] = 8000
    """0 picks a free one."""
    api_key: list[str] = field(default_factory=list)
    """Keys that clients must send. Default: SAMEBITS_API_KEY or VLLM_API_KEY."""
    served_model_name: list[str] = field(default_factory=list)
    """Names that requests may use for the model. Default: MODEL."""
    allowed_origins: list[str] = field(default_factory=list)
    """Web origins that may call the server. Default: none."""
    max_num_queued_reqs: PositiveInt = 1024
    """Prompts that may be open, waiting or running. Beyond it the answer is 503."""
    enable_updates: bool = False
    """Let clients update the weights, pause, sleep and load adapters. They name folders here."""
    shutdown_timeout: Count = 30
    """Seconds that open requests get to finish after SIGTERM or Ctrl-C."""

    def __post_init__(self) -> None:
        check_fields(self)
        if "" in self.api_key:
            raise ValueError("api_key must not be empty")

    def keys(self) -> list[str]:
        found = os.environ.get("SAMEBITS_API_KEY") or os.environ.get("VLLM_API_KEY")
        return self.api_key or ([found] if found else [])
