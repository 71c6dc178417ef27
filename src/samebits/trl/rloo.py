"""RLOO. TRL drops its rollouts' logprobs and sampling masks, so this trainer carries them."""

from typing import Any

import torch
import trl
from trl.trainer.utils import pad

from .trainer import OnSamebits


class RLOOTrainer(OnSamebits, trl.RLOOTrainer):
    """TRL's RLOOTrainer on samebits."""

    _masks: torch.Tensor | None = None  # of the batch in hand
    _sampled: list[list[float]] | None = None  # the new rollouts' logprobs, until they are compared

    def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> Any:
        completions = super()._generate_single_turn(*arguments, **keywords)
        samples, self._masks = self.vllm_generation.latest, None
        self._sampled = [sample.logprobs for sample in samples]
        if self.vllm_generation.return_sampling_mask:
            each = [pad(list(map(torch.tensor, x.masks or ())), padding_value=-1) for x in samples]
            self._masks = pad(each, padding_value=-1)
        return completions

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        return batch if self._masks is None else batch | {"sampling_mask": self._masks}

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        self._masks = inputs.get("sampling_mask")
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        *arguments: Any,
        **others: Any,
    ) -> Any:
        given: Any = (model, input_ids, attention_mask, logits_to_keep, *arguments)
        found = super()._get_per_token_logps_and_entropies(
            *given, sampling_mask=self._masks, **others
        )
        if self._sampled:  # the first pass over new rollouts is the policy's own
            rows = zip(found[0], attention_mask[:, -logits_to_keep:].bool(), strict=True)
            self._log_gap(self._sampled, [row[is_scored] for row, is_scored in rows])
            self._sampled = None
        return found
