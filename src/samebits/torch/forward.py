"""The forward pass over whole sequences, packed end to end."""

from array import array
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from ..backends.batch import POSITIONS, Batch, RowAdapters
from ..backends.ops import Adapter
from ..engine.updates import UpdatableEngine
from ..execution.flight import Flight, Part, make_batch
from .ops import Pass, PolicyOps
from .scores import Targets
from .sequences import Scored
from .weights import TrainedWeights

HEAD_ROWS = 512  # rows of logits that are made at once


class Forward:
    def __init__(
        self,
        engine: UpdatableEngine,
        weights: TrainedWeights,
        adapter: Adapter | None,
        sequences: list[Scored],
        recompute: bool,
    ) -> None:
        self._engine, self._model, self._sequences = engine, engine.runner.model, sequences
        self._adapter = adapter
        self._depths = torch.tensor([depth for x in sequences for depth in x.depths])
        trace, backend = engine.runner.trace, engine.runner.backend
        self._batch, blocks = self._pack()
        layers = [*trace.core.kv_index, *trace.coda.kv_index]
        kept = {layer.shares for layer in layers if layer.shares}
        if self._depths.min() < self._depths.max():
            kept.update(trace.core.kv_index)
        self._common = Pass(
            engine=engine,
            fingerprint=engine.info.base_fingerprint,
            weights=weights,
            recompute=recompute,
            caches={
                group: backend.cache(replace(spec, kv_layers=1), blocks)
                for group, spec in trace.cache_specs(backend).items()
            },
            states=backend.empty(1, trace.state_size),
            kept=kept,
            adapter=adapter,
        )

    def scores(self, temperature: float, with_entropies: bool) -> torch.Tensor:
        """A row for each target: its logprob, and then any entropy."""
        starts, sequences = self._batch.starts.tolist(), self._sequences
        ends = zip(starts[1:], sequences, strict=True)
        wanted = [row for stop, x in ends for row in range(stop - len(x.targets), stop)]
        tokens = list(chain.from_iterable(x.targets for x in sequences))
        masks = list(chain.from_iterable(x.masks for x in sequences))
        pieces = []
        for nth, hidden in enumerate(self._hidden()[wanted].split(HEAD_ROWS)):
            own = slice(nth * HEAD_ROWS, (nth + 1) * HEAD_ROWS)
            targets = Targets(tokens=tokens[own], masks=masks[own], temperature=temperature)
            adapters = RowAdapters.of([self._adapter], len(hidden))
            ops = PolicyOps(self._common, Batch(np.array([0, len(hidden)], np.int32), {}, adapters))
            pieces.append(ops.run_layer(partial(self._read_out, targets, with_entropies), hidden))
        return torch.cat(pieces)

    def _hidden(self) -> torch.Tensor:
        model, batch = self._model, self._batch
        ops: Any = PolicyOps(self._common, batch)
        is_noisy = self._engine.config.initial_state == "noise"
        from_host = model.initial_state(batch.columns[POSITIONS], is_noisy)
        state = [*map(torch.from_numpy, from_host), *model.prelude(ops)]
        x, others = state[0], state[1:]
        for loop in range(self._depths.max()):
            active = (self._depths > loop)[:, None]
            ops = PolicyOps(self._common, batch, None if active.all() else active, ops.kept)
            [looped] = model.core(ops, x, *others)
            x = looped if active.all() else torch.where(active, looped, x)
        ops = PolicyOps(self._common, batch, earlier=ops.kept)
        return model.coda(ops, x, *others)[0]

    def _read_out(
        self, targets: Targets, with_entropies: bool, ops: Any, hidden: torch.Tensor
    ) -> torch.Tensor:
        [logits] = self._model.head(ops, hidden)
        entropies = [targets.entropies(logits)] if with_entropies else []
        return torch.stack([targets.logprobs(self._engine, logits), *entropies], 1)

    def _pack(self) -> tuple[Batch, int]:
        """Also returns how many blocks its tables name."""
        trace, parts, blocks = self._engine.runner.trace, [], 0
        for sequence in self._sequences:
            count = -(-len(sequence.inputs) // self._engine.config.block_size)
            flight = Flight(
                tokens=sequence.inputs,
                start=0,
                tables=dict.fromkeys(trace.windows, array("i", range(blocks, blocks + count))),
                depths=sequence.depths,
                first_wanted=0,
                adapter=self._adapter,
            )
            parts.append(Part(flight, flight.rows, dict.fromkeys(trace.groups, 0)))
            blocks += count
        columns = {POSITIONS, *trace.prelude.columns, *trace.core.columns, *trace.coda.columns}
        return make_batch(list(columns), parts), blocks
