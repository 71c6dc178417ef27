"""The cluster's own flags. The command line reads them without Ray installed."""

from dataclasses import dataclass
from typing import Literal

from ..util.fields import Count, PositiveInt, check_fields

PREFILL_THRESHOLD = 256


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    replicas: PositiveInt = 1
    """Engines that answer requests. Any cluster flag serves through Ray."""
    prefill_replicas: Count = 0
    """Further engines that only prefill, and hand their cache to the others."""
    prefill_threshold: PositiveInt | None = None
    """The shortest prompt, in tokens, that goes to a prefill replica. Default: 256."""
    routing: Literal["prefix", "random"] = "prefix"
    """`prefix` prefers the replica that has seen the start of the prompt."""
    ray_address: str | None = None
    """An existing Ray cluster, as HOST:PORT or `auto`. Default: start Ray on this machine."""

    def __post_init__(self) -> None:
        check_fields(self)
        if self.prefill_threshold and not self.prefill_replicas:
            raise ValueError("prefill_threshold needs prefill_replicas")

    @property
    def engines(self) -> int:
        return self.replicas + self.prefill_replicas
