"""vLLM's module of `EngineArgs`."""

from ..engine_args import EngineArgs

__all__ = ["EngineArgs"]
