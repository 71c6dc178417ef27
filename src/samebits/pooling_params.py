"""vLLM's module of pooling parameters."""

from .params import PoolingParams

__all__ = ["PoolingParams"]
