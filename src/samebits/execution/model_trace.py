"""One dry trace of a whole model: the caches that it needs, its operations and its costs."""

import numpy as np

from ..backends.base import Backend, CacheSpec
from ..backends.batch import CacheGroup
from ..backends.shapes import StageTrace, TensorShape, trace_stage
from ..config import EngineConfig
from ..layers.model import Model
from ..scheduling.pacing import RelativeCosts

# Attention's short chains and softmax run at about two thirds of a matmul's speed.
ATTENTION_SLOWDOWN = 1.5


class ModelTrace:
    """A group's KV layers come in this order: the prelude's, the coda's, then each loop's core."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._config = config
        self.loops = config.num_loops or model.default_loops
        self.prelude = trace_stage(model.prelude)
        from_host = model.initial_state(np.zeros(1, np.int32), noise=False)
        state = (*(TensorShape(part.shape[1]) for part in from_host), *self.prelude.outputs)
        self.core = trace_stage(model.core, *state)
        self.coda = trace_stage(model.coda, state[0])
        [hidden] = self.coda.outputs
        if self.core.outputs != state[:1] or not hidden.wanted:
            raise TypeError(
                "the core must keep its input's shape, and the coda take the wanted rows"
            )
        self.head = trace_stage(model.head, TensorShape(hidden.width))
        self.exit_logit = trace_stage(model.exit_logit, state[0]) if model.exit_gate else None
        self.vocab = self.head.outputs[0].width
        self.groups = list(self.prelude.kv_layers | self.core.kv_layers | self.coda.kv_layers)

    def require(self, backend: Backend) -> None:
        """Refuse a back end that lacks one of the model's operations."""
        stages = filter(None, (self.prelude, self.core, self.coda, self.head, self.exit_logit))
        used = {name for stage in stages for name in stage.operations}
        if lacking := sorted(name for name in used if not hasattr(backend.ops, name)):
            raise ValueError(
                f"this model needs the operation {', '.join(lacking)}, which the {backend.name} "
                "back end lacks"
            )

    def cache_specs(self, backend: Backend) -> dict[CacheGroup, CacheSpec]:
        float32 = self._config.kv_cache_dtype == "float32"
        return {
            group: CacheSpec(
                kv_layers=self.core_kv_layers(group, self.loops - 1).stop,
                kv_heads=group.kv_heads,
                head_dim=group.head_dim,
                block_size=self._config.block_size,
                dtype=np.dtype(np.float32) if float32 else backend.cache_dtype,
            )
            for group in self.groups
        }

    def block_bytes(self, backend: Backend) -> int:
        return sum(spec.block_bytes for spec in self.cache_specs(backend).values())

    def core_kv_layers(self, group: CacheGroup, loop: int) -> range:
        count = self.core.kv_layers[group]
        first = self.prelude.kv_layers[group] + self.coda.kv_layers[group]
        if self._config.kv_layout != "shared":
            first += loop * count
        return range(first, first + count)

    @property
    def token_cost(self) -> int:
        """Multiply-adds with weights in one decoded token."""
        return self._row_cost() + self.head.row_cost

    def relative_costs(self) -> RelativeCosts:
        row = max(self._row_cost(), 1)
        position = sum(stage.position_cost for stage in self._passes())
        return RelativeCosts(
            attention=ATTENTION_SLOWDOWN * position / row, head=self.head.row_cost / row
        )

    def _row_cost(self) -> int:
        return sum(stage.row_cost for stage in self._passes())

    def _passes(self) -> list[StageTrace]:
        return [self.prelude, *[self.core] * self.loops, self.coda]
