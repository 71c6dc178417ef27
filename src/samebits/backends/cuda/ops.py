"""The `Ops` of a GPU. It only allocates and launches, so a graph can hold all of it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..batch import TOKENS, WANTED, CacheGroup
from ..ops import BY_TOKEN, Attention, Ids, Norm
from ..shapes import StageTrace
from .cache import CudaCache
from .kernels import attention, matmul, rope, rowwise
from .kernels.matmul import Weight
from .runtime.device import Device
from .runtime.layout import DeviceBatch

OPERATIONS = {
    *("embed", "linear", "linear with silu", "norm", "columns", "take"),
    *("attend", "attend with a window"),
}


@dataclass(kw_only=True)
class Launcher:
    device: Device
    trace: StageTrace
    caches: Mapping[CacheGroup, CudaCache]
    dtype: torch.dtype  # of activations
    batch: DeviceBatch

    def embed(self, table: Weight, scale: float = 1.0, ids: Ids = BY_TOKEN) -> torch.Tensor:
        tokens = self.batch.columns[TOKENS]
        return rowwise.copy_rows(self.device, table.data, tokens, self.dtype, scale)

    def linear(
        self, x: torch.Tensor, weight: Weight, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        dtype = torch.float32 if weight.spec.float32_out else self.dtype
        added = None if residual is None else self.whole(residual)
        return matmul.linear(self.device, self.whole(x), weight, added, dtype)

    def norm(
        self, x: torch.Tensor, norm: Norm, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        added = None if residual is None else self.whole(residual)
        return rowwise.norm(self.device, self.whole(x), norm, added)

    def columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[:, start:stop]

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layer: Attention
    ) -> torch.Tensor:
        cache, kv_index = self.caches[CacheGroup.of(layer)], self.trace.kv_index[layer]
        context = (self.device, cache, self.batch, layer, kv_index)
        queries = rope.rotate_and_cache(*context, q, k, v)
        return attention.attend(*context, queries, self.dtype)

    def take(self, x: torch.Tensor) -> torch.Tensor:
        return rowwise.copy_rows(self.device, x, self.batch.columns[WANTED], x.dtype)

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        """Only attention and `take` read a view where it lies. Others get a copy."""
        is_view = x.stride(0) != x.shape[1]
        return rowwise.copy_rows(self.device, x, None, x.dtype) if is_view else x
