"""A trainer's logprobs, with the rollout's bits."""

from collections import abc
from collections.abc import Callable
from typing import Any

import torch

from ..llm import LLM
from ..params import SamplingParams
from .bridge import bridge_to, without_autocast
from .digests import digest
from .forward import Column, Forward
from .modules import adapter_of, module_from, tensors_of
from .sequences import Scored, check_sequences
from .weights import TrainedWeights

Ids = abc.Sequence[int]


class Policy:
    """Joins an engine to a module whose tensors have transformers' names, a PEFT model included.

    The module's own forward pass never runs. Without one, `model` is made from the checkpoint.
    With `recompute`, only each layer's input is kept, and the backward pass runs the layer again.
    """

    def __init__(
        self, llm: LLM, model: torch.nn.Module | None = None, *, recompute: bool = False
    ) -> None:
        if not isinstance(llm, LLM):
            raise ValueError(
                "a policy runs its engine's kernels in this process, so it needs an LLM"
            )
        self._engine = engine = llm.engine
        if not engine.info.generates:
            raise ValueError("a policy needs a model that generates, and this one only pools")
        if engine.config.ranks > 1:
            raise ValueError("a policy runs its engine's kernels in this process, and not on ranks")
        if engine.config.kv_layout == "shared":
            raise ValueError('under kv_layout="shared", a policy cannot run positions in parallel')
        if model is None and engine.info.adapter:
            raise ValueError("the engine has an adapter; pass the PEFT model that it belongs to")
        self._place = place = bridge_to(engine.parts.weights.backend).place
        self.model = module_from(engine.parts.weights.ledger, place) if model is None else model
        self.recompute = recompute
        self.digests: dict[str, bytes] = {}  # a digest of each tensor that the engine has had
        self._fingerprint = ""  # the engine's fingerprint after the last sync

    def sync(self) -> None:
        """Give the engine the tensors that have changed, and the active adapter."""
        engine = self._engine
        with engine.turn():
            if engine.info.base_fingerprint != self._fingerprint or engine.parts.weights.discarded:
                self.digests = {}
            adapter = adapter_of(self.model)
            tensors = tensors_of(self.model, engine.parts.weights.ledger)
            digests = {name: digest(tensor) for name, tensor in tensors.items()}
            changed = {
                name: x for name, x in tensors.items() if digests[name] != self.digests.get(name)
            }
            loaded = engine.parts.adapters.load(adapter) if adapter else None
            if changed or not tensors:
                engine.updates.update_weights(changed)
            engine.updates.set_default_adapter(loaded)
            self.digests, self._fingerprint = digests, engine.info.base_fingerprint

    def logprobs(
        self,
        token_ids: abc.Sequence[Ids],
        temperature: float = 1.0,
        *,
        completion_lengths: abc.Sequence[int] | None = None,
        sampling_masks: abc.Sequence[Any] | None = None,
        exit_loops: abc.Sequence[Ids] | None = None,
    ) -> list[torch.Tensor]:
        """Each sequence's logprobs, as a float32 tensor on the engine's device.

        They are those of tokens 1 to the end, or of the last `completion_lengths` tokens.
        `sampling_masks` and `exit_loops` take the values of each sequence's completion.
        """
        scores = self._scores(
            token_ids, temperature, completion_lengths, sampling_masks, exit_loops
        )
        return [sequence[:, 0] for sequence in scores]

    def _scores(
        self,
        token_ids: Any,
        temperature: float,
        lengths: Any,
        masks: Any,
        exit_loops: Any = None,
        columns: abc.Sequence[Column] = (),
    ) -> list[torch.Tensor]:
        """Each sequence's table: a row for each target, of its logprob and then of `columns`."""
        engine, temperature = self._engine, SamplingParams(temperature=temperature).temperature
        sequences = check_sequences(engine.info, token_ids, lengths, masks, exit_loops)
        scores = torch.empty(0, 1 + len(columns), device=self._place)
        with engine.turn(), without_autocast():
            if forward := self._forward(sequences):
                scores = forward.scores(temperature, columns)
        return list(scores.split([len(sequence.targets) for sequence in sequences]))

    def _logits(self, token_ids: Any, lengths: Any) -> Callable[[slice], torch.Tensor]:
        """A function that gives the logits of a slice of all the targets, without gradients."""
        sequences = check_sequences(self._engine.info, token_ids, lengths, None, None)
        with self._engine.turn(), without_autocast(), torch.no_grad():
            forward = self._forward(sequences)
            return forward.logits() if forward else lambda rows: torch.empty(0)

    def _forward(self, sequences: list[Scored]) -> Forward | None:
        self.sync()
        if not (scored := [sequence for sequence in sequences if sequence.targets]):
            return None
        engine = self._engine
        weights = TrainedWeights(engine.parts.weights, self.model)
        adapter = engine.parts.adapters.find(engine.info.adapter)
        return Forward(engine, weights, adapter, scored, self.recompute)
