"""A trainer's forward pass over whole sequences.

`execution/runner.py` has the same loop for the engine. A change to loops belongs in both.
"""

from collections import abc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from ..backends.batch import POSITIONS
from ..backends.specs import Adapter
from ..engine.core import Engine
from .bridge import bridge_to
from .ops import Pass, PolicyOps
from .packing import Packing, plain_batch
from .scores import Targets
from .sequences import Scored
from .weights import TrainedWeights

HEAD_ROWS = 512  # rows of logits that are made at once
# Makes a number for each row of some logits. The slice says which of all the targets those are.
Column = Callable[[Targets, torch.Tensor, slice], torch.Tensor]


class Forward:
    def __init__(
        self,
        engine: Engine,
        weights: TrainedWeights,
        adapter: Adapter | None,
        sequences: list[Scored],
        recompute: bool,
    ) -> None:
        runner = engine.parts.executor.runner
        trace, backend, bridge = runner.trace, runner.backend, bridge_to(runner.backend)
        self._engine, self._model, self._sequences = engine, runner.model, sequences
        self._packing = packing = Packing(runner, sequences, adapter, bridge.place)
        layers = [*trace.core.kv_index, *trace.coda.kv_index]
        kept = {layer.kv_source for layer in layers if layer.kv_source}
        if packing.depths.min() < packing.depths.max():
            kept.update(trace.core.kv_index)
        self._common = Pass(
            engine=engine,
            bridge=bridge,
            fingerprint=engine.info.base_fingerprint,
            weights=weights,
            recompute=recompute,
            caches={
                group: backend.cache(replace(spec, kv_layers=1), packing.blocks)
                for group, spec in trace.cache_specs(backend).items()
            },
            states=backend.empty(1, trace.state_size),
            kept=kept,
            adapter=adapter,
            packing=packing,
        )

    def logits(self) -> Callable[[slice], torch.Tensor]:
        """A function that gives the logits of a slice of the targets, without gradients."""
        wanted = self._hidden()

        @torch.no_grad()
        def logits(rows: slice) -> torch.Tensor:
            return self._model.head(self._head_ops(wanted[rows]), wanted[rows])[0]

        return logits

    def scores(self, temperature: float, columns: abc.Sequence[Column]) -> torch.Tensor:
        """A row for each target: its logprob, and then the columns."""
        sequences, wanted = self._sequences, self._hidden()
        tokens = list(chain.from_iterable(x.targets for x in sequences))
        masks = list(chain.from_iterable(x.masks for x in sequences))
        is_processed = self._engine.config.logprobs_mode == "processed_logprobs"
        banned = [word[0] for word in self._engine.info.banned if is_processed and len(word) == 1]
        pieces = []
        for nth, hidden in enumerate(wanted.split(HEAD_ROWS)):
            piece = slice(nth * HEAD_ROWS, (nth + 1) * HEAD_ROWS)
            targets = Targets(
                tokens=tokens[piece], masks=masks[piece], temperature=temperature, banned=banned
            )
            read_out = partial(self._read_out, targets, columns, piece)
            pieces.append(self._head_ops(hidden).run_layer(read_out, hidden))
        return torch.cat(pieces)

    def _head_ops(self, hidden: torch.Tensor) -> Any:
        return PolicyOps(self._common, plain_batch(len(hidden), self._common.adapter))

    def _hidden(self) -> torch.Tensor:
        """The hidden row before each target."""
        model, batch, depths = self._model, self._packing.rows, self._packing.depths
        ops: Any = PolicyOps(self._common, batch)
        is_noisy = self._engine.config.initial_state == "noise"
        from_host = model.initial_state(batch.columns[POSITIONS], is_noisy)
        place = self._common.bridge.place
        state = [*(torch.as_tensor(x, device=place) for x in from_host), *model.prelude(ops)]
        for loop in range(depths.max()):
            active = None if depths.min() > loop else (depths > loop)[:, None].to(place)
            ops = PolicyOps(self._common, batch, active, ops.kept)
            for nth, looped in enumerate(model.core(ops, *state)):
                state[nth] = looped if active is None else torch.where(active, looped, state[nth])
        ops = PolicyOps(self._common, batch, earlier=ops.kept)
        return model.coda(ops, *state)[0].index_select(0, self._packing.wanted)

    def _read_out(
        self,
        targets: Targets,
        columns: abc.Sequence[Column],
        piece: slice,
        ops: Any,
        hidden: torch.Tensor,
    ) -> torch.Tensor:
        [logits] = self._model.head(ops, hidden)
        others = (column(targets, logits, piece) for column in columns)
        return torch.stack([targets.logprobs(self._engine, logits), *others], 1)
