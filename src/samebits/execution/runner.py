"""The engine's forward loop. Rows at different depths share each pass over the core's weights.

`torch/forward.py` has the same loop for a trainer. A change to loops belongs in both.
"""

import copy
from collections import abc
from collections.abc import Mapping

import numpy as np

from ..backends.base import Backend, HostJob, Pipeline
from ..backends.specs import Adapter, Array, Tensor
from ..config import EngineConfig
from ..layers.model import Decoder, Model
from ..layers.taps import Taps
from ..scheduling.cache.kinds import Window
from ..util import exact
from .caches import DeviceCaches
from .flight import Flight, Part, adapted_rows, make_batch
from .model_trace import ModelTrace


class Runner:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        config: EngineConfig,
        num_blocks: Mapping[Window, int],
        num_slots: int = 0,
    ) -> None:
        self.backend, self.config = backend, config
        trace = ModelTrace(model, config)
        self.caches = DeviceCaches(trace, backend, num_blocks, num_slots)
        self._take_model(model, trace)

    def _take_model(self, model: Model, trace: ModelTrace) -> None:
        self.model, self.trace, backend, config = model, trace, self.backend, self.config
        self.loops, self.vocab = trace.loops, trace.vocab
        for rope in trace.ropes:
            rope.fit_length(config.max_model_len or model.max_len)
        self._prelude, self._core, self._coda, self._head = (
            backend.stage(stage, self.caches.kv, self.caches.states)
            for stage in (trace.prelude, trace.core, trace.coda, trace.head)
        )
        if trace.pooled_head:
            self._pooled_head = backend.stage(trace.pooled_head, self.caches.kv)
        if trace.exit_logit:
            self._exit_logit = backend.stage(trace.exit_logit, self.caches.kv)
        self._core_trace, self._coda_trace = trace.core, trace.coda
        self._prelude_place, self._coda_place = trace.prelude_place, trace.coda_place
        self._core_places = [trace.core_place(loop) for loop in range(trace.loops)]
        if isinstance(backend, Pipeline):
            backend.locate(self._prelude, [self._prelude_place])
            backend.locate(self._core, self._core_places)
            backend.locate(self._coda, [self._coda_place])
        self._shared = config.kv_layout == "shared"
        self.flights: list[Flight] = []  # oldest first
        self._state: list[Tensor] = []
        self.passes = 0  # core passes in the latest run
        self.landed_state: list[Tensor] = []  # the latest run's landed rows, before the coda
        self.tapped: list[Tensor] = []  # under `tap`: each tap for all those rows

    def tap(self, taps: Taps) -> None:
        """Have each run leave these taps in `tapped`. The model must run each layer once."""
        assert isinstance(self.model, Decoder) and not self.model.looped
        self._core_trace, self._coda_trace = traces = self.trace.tapped_stages(self.model, taps)
        self._core, self._coda = (
            self.backend.stage(stage, self.caches.kv, self.caches.states) for stage in traces
        )

    def with_model(self, model: Model) -> "Runner":
        """A runner of other weights of the same shapes, on the same cache and states."""
        twin = copy.copy(self)
        twin._take_model(model, ModelTrace(model, self.config))
        return twin

    def shallow(self, loops: int) -> "Runner":
        """A runner of only the first loops, on the same weights and cache."""
        twin = copy.copy(self)
        twin.loops = loops
        twin.clear()
        return twin

    @property
    def rows_in_flight(self) -> int:
        return sum(len(flight.active) + flight.queued for flight in self.flights)

    def run(
        self, flights: list[Flight], meanwhile: HostJob | None = None
    ) -> tuple[list[Flight], Tensor]:
        """Add flights, and run core passes until some land. The host does `meanwhile` in the first.

        Returns the landed flights and their wanted rows.
        """
        if flights:
            self._take_off(flights)
        self.passes = 0
        while not (landing := self._ready_to_land()):
            self._make_pass(None if self.passes else meanwhile)
            self.passes += 1
        if meanwhile and not self.passes:
            meanwhile()
        return landing, self._land(landing)

    def logits(self, hidden: Tensor, adapters: abc.Sequence[Adapter | None] = ()) -> Tensor:
        """The head's logits for hidden rows.

        If any row has an adapter, `adapters` has an entry for every row.
        """
        return self._head(adapted_rows(adapters), hidden)[0]

    def read_rows(self, hidden: Tensor, adapters: abc.Sequence[Adapter | None]) -> Array:
        """The values to pool: a classifier's logits, or else the hidden rows themselves."""
        if self.model.classifier and not self.model.pooled_head:
            logits = self.logits(hidden, adapters)
            return self.backend.download(logits, self.trace.head.outputs[0].width)
        return self.backend.download(hidden, self.trace.hidden)

    def read_pooled(self, row: Array, adapter: Adapter | None) -> Array:
        """A pooled row, after the head that reads it if the model has one."""
        if not (trace := self.trace.pooled_head):
            return row
        given = self.backend.upload(row.astype("float32")[None])
        [out] = self._pooled_head(adapted_rows([adapter]), given)
        return self.backend.download(out, trace.outputs[0].width)[0]

    def clear(self) -> None:
        self.flights, self._state = [], []

    def _take_off(self, flights: list[Flight]) -> None:
        fresh = [flight for flight in flights if not flight.state]
        resumed = [flight for flight in flights if flight.state]
        # Resumed flights go first: the others may read blocks that they write.
        states = [self._state, *(x.state for x in resumed), self._begin(fresh) if fresh else None]
        self._state = [self.backend.concat(x) for x in zip(*filter(None, states), strict=True)]
        for flight in flights:
            # A shared KV layer is overwritten in each loop, so positions must go one after another.
            flight.active = range(1) if self._shared else flight.rows
            flight.queued = len(flight.tokens) - len(flight.active)
        self._arrange(self.flights + resumed + fresh)

    def _begin(self, flights: list[Flight]) -> list[Tensor]:
        parts = [Part(flight, flight.rows, *self._prelude_place) for flight in flights]
        from_host: tuple[Array, ...] = ()
        if self.trace.starts_on_host:
            positions = np.array([flight.start + row for flight in flights for row in flight.rows])
            from_host = self.model.initial_state(positions, self.config.initial_state == "noise")
        batch = make_batch(self.trace.prelude.columns, parts)
        embedded, offset = self._prelude(batch), 0
        for flight in flights:
            for row, overlays in flight.overlay:
                for tensor, rows in zip(embedded, overlays, strict=False):
                    tensor[offset + row : offset + row + len(rows)] = rows
            offset += len(flight.tokens)
        return [*map(self.backend.upload, from_host), *embedded]

    def _make_pass(self, meanwhile: HostJob | None) -> None:
        flying = [flight for flight in self.flights if flight.active]
        parts = [Part(flight, flight.active, *self._core_places[flight.loop]) for flight in flying]
        batch = make_batch(self._core_trace.columns, parts)
        rows = index_of([flight.offset + row for flight in flying for row in flight.active])
        results = self._core(batch, *(tensor[rows] for tensor in self._state), meanwhile=meanwhile)
        changed = len(self.trace.core.outputs)
        self.tapped = list(results[changed:])
        for tensor, result in zip(self._state, results[:changed], strict=False):
            tensor[rows] = result
        for flight in flying:
            flight.loop += 1
        self._decide_exits(flying)
        for flight in flying:
            self._let_out(flight)

    def _decide_exits(self, flying: list[Flight]) -> None:
        asking = [
            (flight, row)
            for flight in flying
            if flight.active[-1] >= flight.first_undecided and flight.loop < flight.rule.max_loops
            for row in flight.active
            if row >= flight.first_undecided
        ]
        if not asking:
            return
        rows = [flight.offset + row for flight, row in asking]
        [logits] = self._exit_logit(
            adapted_rows([x.adapter for x, _ in asking]), self._state[0][rows]
        )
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
            for row in before:
                if flight.depths[row] == loop:
                    self._fill_deeper_loops(flight, row)

    def _fill_deeper_loops(self, flight: Flight, row: int) -> None:
        """Copy an exited token's last keys and values into the deeper loops, where later tokens
        read them.
        """
        index, slot = divmod(flight.start + row, self.config.block_size)
        for group, cache in self.caches.kv.items():
            last = self.trace.core_kv_layers(group, flight.loop - 1)
            deepest = self.trace.core_kv_layers(group, self.loops - 1)
            if last:
                block = flight.tables[group.window][index]
                cache.copy_layers(block, slot, last, range(last.stop, deepest.stop))

    def _ready_to_land(self) -> list[Flight]:
        """The flights whose rows have all exited, except those whose prefix another flight is still
        writing.
        """
        landing: list[Flight] = []
        staying: list[Flight] = []
        for flight in self.flights:
            waits = flight.active or any(
                x.writes_for(flight, self.config.block_size) for x in staying
            )
            (staying if waits else landing).append(flight)
        return landing

    def _land(self, landing: list[Flight]) -> Tensor:
        landed_rows = index_of([flight.offset + row for flight in landing for row in flight.rows])
        self.landed_state = [tensor[landed_rows] for tensor in self._state]
        hidden = self._run_coda(landing)
        landed = set(landing)
        staying = [flight for flight in self.flights if flight not in landed]
        kept = [flight.offset + row for flight in staying for row in flight.rows]
        self._state = [tensor[kept] for tensor in self._state] if kept else []
        self._arrange(staying)
        return hidden

    def _run_coda(self, landing: list[Flight]) -> Tensor:
        """Run the coda on landing flights.

        A coda that writes no cache skips the rows before the first wanted row.
        """
        parts: list[Part] = []
        rows: list[int] = []
        wanted: list[int] = []
        for flight in landing:
            coda_rows = flight.rows
            if self.trace.coda_only_reads:
                coda_rows = coda_rows[min(flight.first_wanted, len(coda_rows) - 1) :]
            parts.append(Part(flight, coda_rows, *self._coda_place))
            shift = len(rows) - coda_rows.start
            wanted += range(shift + flight.wanted.start, shift + flight.wanted.stop)
            rows += range(flight.offset + coda_rows.start, flight.offset + coda_rows.stop)
        state = self.landed_state
        if self.trace.coda_only_reads:
            state = [tensor[rows] for tensor in self._state]
        hidden, *tapped = self._coda(make_batch(self._coda_trace.columns, parts, wanted), *state)
        self.tapped += tapped
        return hidden

    def _arrange(self, flights: list[Flight]) -> None:
        self.flights, offset = flights, 0
        for flight in flights:
            flight.offset, offset = offset, offset + len(flight.tokens)


def index_of(rows: list[int]) -> slice | list[int]:
    """An index for these rows: a slice if they are consecutive, which avoids a copy."""
    if rows and rows == list(range(rows[0], rows[-1] + 1)):
        return slice(rows[0], rows[-1] + 1)
    return rows
