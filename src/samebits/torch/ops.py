"""`Ops` on PyTorch's tensors. Each runs the engine's kernel, and has the reference's gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from ..backends.base import Cache
from ..backends.batch import Batch, CacheGroup
from ..backends.ops import POSITIONAL, Ops
from ..backends.shapes import StageTrace, TensorShape, trace_stage
from ..backends.specs import Adapter, Attention, Tensor
from ..engine.core import Engine
from .bridge import Bridge
from .meanings import SequenceOps
from .operation import Operation
from .packing import Packing
from .weights import TrainedWeights

KeysAndValues = dict[Attention, tuple[torch.Tensor, torch.Tensor]]
ROWS = object()  # stands for activations among an operation's arguments


@dataclass(frozen=True, kw_only=True)
class Pass:
    """The state that all operations of one forward pass share."""

    engine: Engine
    bridge: Bridge
    fingerprint: str  # the base weights' fingerprint when the pass began
    weights: TrainedWeights
    packing: Packing
    recompute: bool
    caches: Mapping[CacheGroup, Cache]  # one layer's caches, which each attention overwrites
    states: Tensor  # a slot that is neither read nor written
    adapter: Adapter | None  # held, since a batch has only its id
    kept: set[Attention]  # layers whose keys and values are needed again

    @property
    def cache_dtype(self) -> np.dtype[Any]:
        return next(x.spec.dtype for group, x in self.caches.items() if not group.is_float32)


@dataclass
class PolicyOps:
    """The operations of one stage in one loop. Every row is wanted."""

    common: Pass
    batch: Batch
    # Rows that have exited keep the keys and values of the loop before.
    active: torch.Tensor | None = None
    earlier: KeysAndValues = field(default_factory=dict)
    kept: KeysAndValues = field(default_factory=dict)

    def run(self, name: str, *arguments: Any, **keywords: Any) -> torch.Tensor:
        named: dict[Any, Any] = {**dict(enumerate(arguments)), **keywords}
        rows = [x for x in named.values() if _is_rows(x)]
        others = {key: ROWS if _is_rows(x) else x for key, x in named.items()}
        common, batch, parameters = self.common, self.batch, list[torch.Tensor]()
        weights, cache_dtype = common.weights, common.cache_dtype

        def call(ops: Any, inputs: Any, convert: Callable[[Any], Any] = lambda x: x) -> Any:
            given = iter(inputs)
            filled = {key: next(given) if x is ROWS else convert(x) for key, x in others.items()}
            by_name = {key: x for key, x in filled.items() if isinstance(key, str)}
            return getattr(ops, name)(
                *(x for k, x in filled.items() if k not in by_name), **by_name
            )

        def note(parameter: torch.Tensor) -> torch.Tensor:
            parameters.append(parameter)
            return parameter

        def meaning(*inputs: torch.Tensor) -> torch.Tensor:
            leaves = iter(inputs[count:])
            types = {"dtype": torch.float32, "cache_dtype": cache_dtype}
            ops = SequenceOps(trace=trace, caches={}, states=None, batch=batch, **types)
            return call(ops, inputs[:count], lambda x: weights.twin(x, lambda _: next(leaves)))

        for argument in others.values():
            weights.twin(argument, note)
        count, shapes = len(rows), (TensorShape(x.shape[1]) for x in rows)
        trace = trace_stage(lambda ops, *inputs: (call(ops, inputs),), *shapes)
        return Operation.apply(lambda: self._compute(trace, rows), meaning, *rows, *parameters)

    def mix(self, name: str, *arguments: Any) -> torch.Tensor:
        packing = self.common.packing
        whole = PolicyOps(self.common, packing.whole)
        return packing.over_sequences(partial(whole.run, name), *arguments)

    def __getattr__(self, name: str) -> Callable[..., torch.Tensor]:
        if not hasattr(Ops, name):
            raise AttributeError(name)
        return partial(self.mix if name in POSITIONAL else self.run, name)

    def select(self, *arguments: Any) -> torch.Tensor:
        """Choose. A choice has no gradient, so an optimiser leaves the indexer's weights alone."""
        return self.mix("select", *arguments).detach()

    def columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[:, start:stop]

    def attend(
        self, q: torch.Tensor, k: Any, v: Any, layer: Attention, *others: torch.Tensor | None
    ) -> torch.Tensor:
        """Attend. A layer with a `kv_source` rotates and rounds that layer's keys again, which
        gives what the cache would hold.
        """
        if source := layer.kv_source:
            k, v = (self.earlier | self.kept)[source]
            layer = replace(layer, kv_source=None, k_norm=source.k_norm, v_norm=source.v_norm)
        elif self.active is not None:
            pairs = zip((k, v), self.earlier[layer], strict=True)
            k, v = (torch.where(self.active, new, old) for new, old in pairs)
        if layer in self.common.kept:
            self.kept.setdefault(layer, (k, v))
        return self.mix("attend", q, k, v, layer, *others)

    def run_layer(self, layer: Callable[..., Any], x: torch.Tensor) -> Any:
        if self.common.recompute:
            return checkpoint(layer, self, x, use_reentrant=False, preserve_rng_state=False)
        return layer(self, x)

    def _compute(self, trace: StageTrace, rows: list[torch.Tensor]) -> torch.Tensor:
        common, engine = self.common, self.common.engine
        with engine.turn():
            if engine.info.base_fingerprint != common.fingerprint or engine.parts.weights.discarded:
                raise RuntimeError(
                    "the engine's weights have changed since this forward pass began"
                )
            backend = engine.parts.weights.backend
            inputs = map(common.bridge.from_torch, rows)
            [result] = backend.stage(trace, common.caches, common.states)(self.batch, *inputs)
            return common.bridge.to_torch(result, trace.outputs[0].width)


def _is_rows(argument: object) -> bool:
    """Whether an argument is activations.

    On a GPU a weight vector is a PyTorch tensor too, but has one axis.
    """
    return isinstance(argument, torch.Tensor) and argument.ndim == 2
