"""Each of the engine's weights, as a function of a trainer's tensors."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..backends.reference.weights import Weight
from ..backends.specs import Matrix, Vector
from ..checkpoints.config.multimodal import is_of_text_model
from ..loading.live_weights import LiveWeights
from ..weights.ledger import Binding, Ledger, Source
from ..weights.lora import Factors
from ..weights.replay import Replay
from .bridge import bridge_to
from .modules import adapter_of, paddings_of, tensors_of
from .operation import Product

Take = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class TrainedWeight(Weight):
    """A weight made of a trainer's tensors.

    It multiplies by each tensor in turn, so they are never stacked.
    """

    binding: Binding
    ledger: Ledger
    tensors: dict[str, torch.Tensor]
    factors: dict[str, Factors]
    padding: int | None

    def sums(self, x: torch.Tensor, expert: int) -> torch.Tensor:
        spec, sources = self.spec, self.binding.sources
        if spec.by_heads:
            return Product.apply(x, self._heads[expert], self._kept_as(sources[0]), True)
        each = len(sources) // spec.experts
        parts = [self._part(x, source) for source in sources[expert * each : (expert + 1) * each]]
        sums = torch.cat(parts, 1) if each > 1 else parts[0]
        if self.binding.order is not None:
            sums = sums.index_select(1, torch.as_tensor(self.binding.order))
        return sums if self.bias is None else sums + self.bias.view(spec.experts, -1)[expert]

    def _part(self, x: torch.Tensor, source: Source) -> torch.Tensor:
        if source.name in self.tensors or not source.stack:
            weight = self.tensors[source.name]
        else:
            weight = self._unstacked[source.stack.expert][source.stack.rows]
        is_read = self.spec.activation is not None or source.stack is not None
        part = Product.apply(x, source.arrange(weight), self._kept_as(source), is_read)
        if factors := self.factors.get(source.name):
            part = part + (x @ factors.down.T * factors.scale) @ factors.up.T
        return part

    def _kept_as(self, source: Source) -> Any:
        return getattr(torch, self.ledger.kinds[source.name].dtype.name)

    @cached_property
    def _heads(self) -> tuple[torch.Tensor, ...]:
        return self.binding.sources[0].arrange(self.data).chunk(self.spec.experts)

    @cached_property
    def _unstacked(self) -> tuple[torch.Tensor, ...]:
        """Each expert's tensor, split in one operation.

        Indexed one at a time, each would get a gradient as large as the stack.
        """
        return self.data.unbind()


class TrainedWeights(Replay):
    """A reader over a trainer's tensors.

    A family's constructor runs on it, and so derives each vector and bias in PyTorch.
    """

    def __init__(self, live: LiveWeights, module: torch.nn.Module) -> None:
        live.require_trainable()
        super().__init__(ledger := live.ledger, live.backend, live.loader.bits)
        self._place = bridge_to(live.backend).place
        self._trained, self._paddings = tensors_of(module, ledger), paddings_of(module)
        adapter = adapter_of(module)
        names = {layer: ledger.find(f"{layer}.weight") or "" for layer in adapter}
        self._factors = {ledger.tied.get(name, name): adapter[x] for x, name in names.items()}
        # Keyed by the id of the engine's own vector.
        self._derived: dict[int, torch.Tensor] = {}
        self._bindings: dict[int, Binding] = {}
        live.loader.build(self)

    def twin(self, argument: Any, take: Take) -> Any:
        """An operation's argument in the form that the reference takes.

        `take` sees or replaces each tensor.
        """
        if id(argument) in self._derived:
            return take(self._derived[id(argument)])
        if id(argument) in self._bindings:
            return self._weight(self._bindings[id(argument)], take)
        if is_dataclass(argument) and not isinstance(argument, type):
            twins = {k: self.twin(x, take) for k, x in vars(argument).items()}
            if any(twins[k] is not x for k, x in vars(argument).items()):
                return replace(argument, **twins)
        return argument

    def floats(self, name: str, *shape: int) -> Any:
        """The engine's rounded values, with the gradient of the trainer's tensor."""
        rounded = self._loaded.floats[name := self._prefix + name]
        if not is_of_text_model(name):
            return rounded
        trained = self._tensor(name).to(self._place, torch.float32)
        return torch.tensor(rounded, device=self._place) + (trained - trained.detach())

    def exp(self, values: Any) -> Any:
        return values.exp()

    def join(self, parts: list[Any]) -> Any:
        return torch.cat([torch.as_tensor(part, device=self._place) for part in parts])

    def vector(self, values: Any) -> Vector:
        vector = next(self._vectors)
        self._derived[id(vector)] = torch.as_tensor(values, device=self._place).float()
        return vector

    def _matrix(self, binding: Binding) -> Matrix:
        self._bindings[id(matrix := next(self._matrices))] = binding
        return matrix

    def _weight(self, binding: Binding, take: Take) -> TrainedWeight:
        stack, names = binding.sources[0].stack, [source.name for source in binding.sources]
        if stack and names[0] not in self._trained:
            names = [stack.name]
        tensors = {name: take(self._tensor(name)) for name in names}
        factors = {
            name: Factors(take(module_factors.down), take(module_factors.up), module_factors.scale)
            for name in names
            if (module_factors := self._factors.get(name))
        }
        return TrainedWeight(
            spec=binding.spec,
            data=tensors[names[0]],
            bias=None if binding.bias is None else take(binding.bias),
            binding=binding,
            ledger=self._loaded,
            tensors=tensors,
            factors=factors,
            padding=self._paddings.get(id(self._trained[names[0]])),
        )

    def _tensor(self, name: str) -> torch.Tensor:
        if name not in self._trained:
            raise ValueError(f"the module has no tensor {name}")
        return self._trained[name]
