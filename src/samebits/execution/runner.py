"""The only forward loop. Rows at different depths share each pass over the core's weights."""

import copy
from typing import Any

import numpy as np

from ..backends.base import Backend, CacheSpec, Tensor
from ..config import EngineConfig
from ..layers.model import Model
from ..util import exact
from .flight import Flight, make_batch


def cache_spec(model: Model, config: EngineConfig, backend: Backend) -> CacheSpec:
    """Planes come in this order: the prelude's, the coda's, then the core's for each loop."""
    sets = 1 if config.kv_layout == "shared" else config.num_loops or model.default_loops
    planes = len(model.prelude_layers) + len(model.coda_layers) + sets * len(model.core_layers)
    dtype: Any = backend.cache_dtype if config.kv_cache_dtype == "auto" else np.dtype(np.float32)
    return CacheSpec(planes, model.sizes.kv_heads, model.sizes.head_dim, config.block_size, dtype)


class Runner:
    def __init__(
        self, model: Model, backend: Backend, config: EngineConfig, num_blocks: int
    ) -> None:
        self.model, self.backend, self.config = model, backend, config
        self.loops = config.num_loops or model.default_loops
        self.cache = backend.cache(cache_spec(model, config, backend), num_blocks)
        self._prelude, self._core, self._gate, self._coda, self._head = (
            backend.stage(function, self.cache)
            for function in (model.prelude, model.core, model.gate, model.coda, model.head)
        )
        self._shared = config.kv_layout == "shared"
        self.flights: list[Flight] = []  # in the order in which they took off
        self._state: list[Tensor] = []
        self.passes = 0  # made in the latest run
        self.landed_state: list[Tensor] = []  # of the rows that it returned, before their coda

    def shallow(self, loops: int) -> "Runner":
        """A runner of only the first loops, on the same weights and cache."""
        twin = copy.copy(self)
        twin.loops = loops
        twin.clear()
        return twin

    @property
    def rows_in_flight(self) -> int:
        return sum(len(flight.active) + flight.queued for flight in self.flights)

    def run(self, flights: list[Flight]) -> tuple[list[Flight], Tensor]:
        """Add flights, make passes until some land, and return those with their wanted rows."""
        if flights:
            self._take_off(flights)
        self.passes = 0
        while not (landing := self._ready_to_land()):
            self._make_pass()
            self.passes += 1
        return landing, self._land(landing)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(None, hidden)[0]

    def clear(self) -> None:
        self.flights, self._state = [], []

    def _take_off(self, flights: list[Flight]) -> None:
        fresh = [flight for flight in flights if not flight.state]
        resumed = [flight for flight in flights if flight.state]
        # Resumed flights go first: the others may read blocks that they write.
        states = [self._state, *(x.state for x in resumed), self._begin(fresh) if fresh else None]
        self._state = [self.backend.concat(x) for x in zip(*filter(None, states), strict=True)]
        for flight in flights:
            # A shared plane is overwritten in each loop, so positions must go one after another.
            flight.active = range(1) if self._shared else flight.rows
            flight.queued = len(flight.tokens) - len(flight.active)
        self._arrange(self.flights + resumed + fresh)

    def _begin(self, flights: list[Flight]) -> list[Tensor]:
        batch = make_batch(((flight, flight.rows, 0) for flight in flights), self.model.rope)
        made = self.model.start(batch.positions, self.config.initial_state == "noise")
        return [*map(self.backend.upload, made), *self._prelude(batch)]

    def _make_pass(self) -> None:
        flying = [flight for flight in self.flights if flight.active]
        parts = ((flight, flight.active, self._planes(flight.loop).start) for flight in flying)
        rows = np.array([flight.offset + row for flight in flying for row in flight.active])
        [x] = self._core(make_batch(parts, self.model.rope), *(part[rows] for part in self._state))
        self._state[0][rows] = x
        for flight in flying:
            flight.loop += 1
        self._consult_gate(flying)
        for flight in flying:
            self._let_out(flight)

    def _consult_gate(self, flying: list[Flight]) -> None:
        asking = [
            (flight, row)
            for flight in flying
            if flight.active[-1] >= flight.undecided and flight.loop < flight.rule.max_loops
            for row in flight.active
            if row >= flight.undecided
        ]
        if not asking:
            return
        [logits] = self._gate(None, self._state[0][[flight.offset + row for flight, row in asking]])
        stays = (1 / (1 + exact.exp(self.backend.download(logits, 1)[:, 0]))).astype(np.float32)
        for (flight, row), stay in zip(asking, stays, strict=True):
            survival = flight.survival[row] = flight.survival.get(row, np.float32(1)) * stay
            if flight.loop >= flight.rule.min_loops and 1 - survival >= flight.rule.threshold:
                flight.depths[row] = flight.loop

    def _let_out(self, flight: Flight) -> None:
        before, loop = flight.active, flight.loop
        flight.active = [row for row in before if flight.depths[row] > loop]
        if self._shared:
            if flight.queued and not flight.active:
                flight.active, flight.loop = [before[0] + 1], 0
                flight.queued -= 1
        elif loop < self.loops:
            # Deeper loops of later tokens read an exited token's last keys and values.
            deeper = range(self._planes(loop).start, self._planes(self.loops).start)
            for row in before:
                if flight.depths[row] == loop and deeper:
                    block, slot = divmod(flight.start + row, self.config.block_size)
                    self.cache.copy_planes(
                        flight.table[block], slot, self._planes(loop - 1), deeper
                    )

    def _ready_to_land(self) -> list[Flight]:
        """Flights whose rows have all exited, unless one that stays is writing their prefix."""
        landing: list[Flight] = []
        staying: list[Flight] = []
        for flight in self.flights:
            waits = flight.active or any(
                x.writes_for(flight, self.config.block_size) for x in staying
            )
            (staying if waits else landing).append(flight)
        return landing

    def _land(self, landing: list[Flight]) -> Tensor:
        rows: list[int] = []
        wanted: list[int] = []
        for flight in landing:
            wanted += range(len(rows) + flight.wanted, len(rows) + len(flight.tokens))
            rows += range(flight.offset, flight.offset + len(flight.tokens))
        parts = ((flight, flight.rows, len(self.model.prelude_layers)) for flight in landing)
        self.landed_state = [part[rows] for part in self._state]
        [hidden] = self._coda(make_batch(parts, self.model.rope, wanted), self.landed_state[0])
        landed = set(landing)
        staying = [flight for flight in self.flights if flight not in landed]
        kept = [flight.offset + row for flight in staying for row in flight.rows]
        self._state = [part[kept] for part in self._state if kept]
        self._arrange(staying)
        return hidden

    def _arrange(self, flights: list[Flight]) -> None:
        self.flights, offset = flights, 0
        for flight in flights:
            flight.offset, offset = offset, offset + len(flight.tokens)

    def _planes(self, loop: int) -> range:
        model, count = self.model, len(self.model.core_layers)
        first = (
            len(model.prelude_layers)
            + len(model.coda_layers)
            + (0 if self._shared else loop * count)
        )
        return range(first, first + count)
