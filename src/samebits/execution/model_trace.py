"""One dry trace of a whole model: the caches that it needs, its operations and its costs."""

from collections import Counter
from functools import partial
from typing import cast

import numpy as np

from ..backends.base import Backend, CacheSpec
from ..backends.batch import CacheGroup, Place
from ..backends.shapes import StageFunction, StageTrace, TensorShape, trace_stage
from ..backends.specs import Rotary
from ..config import EngineConfig
from ..layers.model import Decoder, Model, Tower
from ..layers.taps import Taps, tapped_coda, tapped_core
from ..layers.wanted import for_wanted_rows
from ..refusals import ModelTraits, refuse_options
from ..scheduling.cache.kinds import Window
from ..scheduling.costs import RelativeCosts

# Attention's short chains and softmax run at about two thirds of a matmul's speed.
ATTENTION_SLOWDOWN = 1.5
STATE_WRITE_COST = 50  # the time to write one float of a state, in multiply-adds


class TowerTrace:
    def __init__(self, tower: Tower) -> None:
        patches, hidden = tower.merge**2, TensorShape(tower.hidden)  # for one token
        self.body = trace_stage(tower.body, TensorShape(tower.patches.spec.inputs), hidden)
        squares = [TensorShape(patches * tower.hidden)] * len(self.body.outputs)
        self.project = trace_stage(tower.project, *squares)
        # Multiply-adds for each token of a tile, and for each pair of them.
        self.token_cost = patches * self.body.row_cost + self.project.row_cost
        self.pair_cost = patches**2 * self.body.position_costs[None]


class ModelTrace:
    """A whole model's stages, caches and costs.

    A group's KV layers are ordered: prelude, coda, then each loop's core. A slot's states are in
    the order in which they run.
    """

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._config = config
        self.loops = config.num_loops or model.default_loops
        self.prelude = trace_stage(model.prelude)
        from_host = model.initial_state(np.zeros(1, np.int32), noise=False)
        self.starts_on_host = bool(from_host)
        state = (*(TensorShape(part.shape[1]) for part in from_host), *self.prelude.outputs)
        self.core = trace_stage(model.core, *state)
        coda = for_wanted_rows(model.coda, *state, earlier=self.core)
        self.coda = trace_stage(coda, *state, earlier=self.core)
        [hidden] = self.coda.outputs
        if self.core.outputs != state[: len(self.core.outputs)]:
            raise TypeError("the core must keep the shapes of its inputs")
        self.hidden = hidden.width
        self.head = trace_stage(_head_of(model), TensorShape(hidden.width))
        pooled = TensorShape(model.pooled_width)
        self.pooled_head = trace_stage(model.pooled_head, pooled) if model.pooled_head else None
        self.exit_logit = trace_stage(model.exit_logit, state[0]) if model.exit_gate else None
        self.vocab = model.embedding.spec.outputs
        self.tower = TowerTrace(model.tower) if model.tower else None
        self.groups = list(self.prelude.kv_layers | self.core.kv_layers | self.coda.kv_layers)
        self.windows = {group.window for group in self.groups}
        self.state_size = sum(stage.state_size for stage in self._passes())  # in floats
        self.state_bytes = 4 * self.state_size
        self.traits = ModelTraits(
            has_entries=any(group.entry_every for group in self.groups),
            has_looped_state=model.looped and bool(self.core.state_size),
            has_two_way_prompt=model.has_two_way_prompt,
        )
        refuse_options(config, self.traits)
        coda_writes = self.coda.kv_layers or self.coda.state_offsets
        self.coda_only_reads = bool(self.coda.kv_index) and not coda_writes

    def tapped_stages(self, model: Decoder, taps: Taps) -> tuple[StageTrace, StageTrace]:
        """The core and the coda, with any tapped rows as their second results."""
        core, coda, state = self.core, self.coda, self.core.inputs
        if taps.inputs_of:
            core = trace_stage(partial(tapped_core, model, taps), *state)
        if taps.last:
            coda = trace_stage(partial(tapped_coda, model, taps), *state)
        return core, coda

    @property
    def ropes(self) -> set[Rotary]:
        columns = (column for stage in self._passes() for column in stage.columns)
        return {cast(Rotary, column.owner) for column in columns if column.name == "rotations"}

    @property
    def prelude_place(self) -> Place:
        return Place(dict.fromkeys(self.groups, 0))

    def core_place(self, loop: int) -> Place:
        first = {group: self.core_kv_layers(group, loop).start for group in self.groups}
        return Place(first, self.prelude.state_size + loop * self.core.state_size)

    @property
    def coda_place(self) -> Place:
        return Place(self.prelude.kv_layers, self.state_size - self.coda.state_size)

    def cache_specs(self, backend: Backend) -> dict[CacheGroup, CacheSpec]:
        named, block_size = self._config.kv_cache_dtype, self._config.block_size
        dtype = backend.cache_dtype if named == "auto" else np.dtype(named)
        return {
            x: CacheSpec.of(x, self.core_kv_layers(x, self.loops - 1).stop, block_size, dtype)
            for x in self.groups
        }

    def block_bytes(self, backend: Backend) -> Counter[Window]:
        sizes = Counter[Window]()
        for group, spec in self.cache_specs(backend).items():
            sizes[group.window] += spec.block_bytes
        return sizes

    def core_kv_layers(self, group: CacheGroup, loop: int) -> range:
        count = self.core.kv_layers[group]
        first = self.prelude.kv_layers[group] + self.coda.kv_layers[group]
        if self._config.kv_layout != "shared":
            first += loop * count
        return range(first, first + count)

    @property
    def token_cost(self) -> int:
        """The multiply-adds with weights that one decoded token takes."""
        return sum(stage.row_cost for stage in (*self._passes(), self.head))

    @property
    def expert_cost(self) -> int:
        """The part of `token_cost` that is in experts."""
        return sum(stage.expert_costs.total() for stage in self._passes())

    def relative_costs(self) -> RelativeCosts:
        wanted_only = self.head.row_cost + (self.coda.row_cost if self.coda_only_reads else 0)
        row = max(self.token_cost - wanted_only, 1)
        positions = sum((stage.position_costs for stage in self._passes()), Counter[Window]())
        attention = {window: ATTENTION_SLOWDOWN * cost / row for window, cost in positions.items()}
        experts = sum((stage.expert_costs for stage in self._passes()), Counter[float]())
        tower = self.tower
        return RelativeCosts(
            attention=attention.get(None, 0.0),
            head=(wanted_only + STATE_WRITE_COST * self.state_size) / row,
            windows=tuple((window, cost) for window, cost in attention.items() if window),
            experts=tuple((cost / self.token_cost, chosen) for chosen, cost in experts.items()),
            tile_token=tower.token_cost / row if tower else 0.0,
            tile_pair=ATTENTION_SLOWDOWN * tower.pair_cost / row if tower else 0.0,
        )

    def _passes(self) -> list[StageTrace]:
        return [self.prelude, *[self.core] * self.loops, self.coda]


def _head_of(model: Model) -> StageFunction:
    if model.classifier and not model.pooled_head:
        return model.classifier
    return model.head if model.unembedding else lambda ops, x: (x,)
