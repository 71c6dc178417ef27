"""vLLM's module of `LoRARequest`."""

from ..params import LoRARequest

__all__ = ["LoRARequest"]
