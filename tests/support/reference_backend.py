"""As much of a `Backend` as it takes to load a model and run it forward, in float64."""

from collections import abc
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from samebits.backends.base import CacheSpec, Stage
from samebits.backends.batch import CacheGroup
from samebits.backends.blocks import Blocks
from samebits.backends.reference.ops import ReferenceCache, ReferenceOps
from samebits.backends.reference.weights import Weight
from samebits.backends.shapes import StageTrace
from samebits.backends.specs import Array, MatrixSpec, Piece
from samebits.util import host


class ReferenceBackend:
    """A back end that never quantises: a weight keeps the values that it was given."""

    name = "reference"
    cache_dtype = np.dtype(np.float16)

    def free_memory(self) -> int:
        return host.free_memory()

    def avoid_float16(self) -> None:
        pass

    def keeps(self, spec: MatrixSpec) -> bool:
        return not spec.mixed

    def matrix_bytes(self, spec: MatrixSpec) -> int:
        return spec.experts * spec.outputs * spec.inputs * 8

    def matrix(self, spec: MatrixSpec, pieces: Iterable[Piece], bias: Array | None) -> Weight:
        biases = np.zeros(spec.experts * spec.outputs) if bias is None else bias
        values = np.concatenate([x.widen() if isinstance(x, Blocks) else x for x in pieces])
        if spec.input_order is not None:
            values = values[:, np.argsort(spec.input_order)]
        return Weight(spec, self.upload(values), self.vector(biases))

    def vector(self, values: Array) -> torch.Tensor:
        return self.upload(values)

    def cache(self, spec: CacheSpec, num_blocks: int) -> ReferenceCache:
        return ReferenceCache(spec)

    def empty(self, rows: int, width: int) -> torch.Tensor:
        return torch.full((rows, width), torch.nan, dtype=torch.float64)

    def stage(
        self,
        trace: StageTrace,
        caches: Mapping[CacheGroup, ReferenceCache],
        states: torch.Tensor | None = None,
    ) -> Stage:
        def run(batch, *inputs, meanwhile=None):
            if meanwhile:
                meanwhile()
            copies = (x.clone() for x in inputs)  # gradients need them, and the runner reuses them
            ops = ReferenceOps(trace=trace, caches=caches, states=states, batch=batch)
            return trace.function(ops, *copies)

        return run

    def upload(self, rows: Array) -> torch.Tensor:
        return torch.from_numpy(rows.astype(np.float64))

    def download(self, x: torch.Tensor, width: int) -> Array:
        return x.detach().numpy()[:, :width]

    def concat(self, parts: abc.Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts))
