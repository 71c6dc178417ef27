"""On-policy distillation, from the logits that the student's and the teacher's engines give."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import trl

from ..torch.forward import Column
from ..torch.operation import Operation
from ..torch.scores import Targets
from .rollouts import IMAGES
from .trainer import OnSamebits, as_table, unpadded


class DistillationTrainer(OnSamebits, trl.DistillationTrainer):
    """TRL's DistillationTrainer on samebits. Each teacher gets an engine of its own."""

    def _compute_loss(self, student: Any, inputs: Any, num_items_in_batch: Any) -> Any:
        """The loss, and the sums that TRL makes its metrics from."""
        if inputs.get("pixel_values") is not None:
            raise ValueError(IMAGES)
        ids, mask = (
            torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1)
            for x in ("ids", "mask")
        )
        counts = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        teacher_ids = inputs.get("teacher_id") or [None] * len(ids)
        sums, totals = torch.zeros(2), torch.zeros(2, len(self.teacher_models))
        for index, (name, teacher) in enumerate(self.teacher_models.items()):
            if rows := [row for row, own in enumerate(teacher_ids) if own == name]:
                table = self._divergences(
                    teacher, *unpadded(ids[rows], mask[rows], counts.shape[1])
                )
                own = (table[..., 1:] * counts[rows, :, None]).sum((0, 1)).cpu()
                sums = sums + own
                totals[:, index] = torch.tensor([own[0].item(), counts[rows].sum()])
        items = counts.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        sums, totals = sums.to(ids.device), totals.to(ids.device)
        return sums[0] / items, sums[1].detach(), counts.sum(), totals

    def _divergences(
        self, teacher: Any, sequences: list[torch.Tensor], is_scored: torch.Tensor
    ) -> torch.Tensor:
        """A table of each token's logprob, divergence from the teacher, and entropy."""
        lengths = is_scored.sum(1).tolist()
        taught = self._frozen_policy(teacher)._logits(sequences, lengths)
        # A completion of several turns is no single sample, so its gap is not measured.
        known = {(*x.prompt, *x.tokens): x for x in self.vllm_generation.latest}
        samples = [known.get(tuple(x.tolist())) for x in sequences]
        samples = [
            x if x and len(x.tokens) == n else None for x, n in zip(samples, lengths, strict=True)
        ]
        masks = [sample and sample.masks for sample in samples]
        columns: list[Column] = [partial(_divergence, taught, self.beta), Targets.entropies]
        scores = self.policy._scores(sequences, self.temperature, lengths, masks, columns=columns)
        self._log_gap([x.logprobs if x else [] for x in samples], [x[:, 0] for x in scores])
        return as_table(scores, is_scored)


def _divergence(
    taught: Callable[[slice], torch.Tensor],
    beta: float,
    targets: Targets,
    logits: torch.Tensor,
    rows: slice,
) -> torch.Tensor:
    """The generalised Jensen-Shannon divergence. At `beta` 0 it is the KL, and at 1 the reverse."""

    def meaning(*both: torch.Tensor) -> torch.Tensor:
        student, teacher = ((x / (targets.temperature or 1)).log_softmax(1) for x in both)
        if beta in (0, 1):
            return _kl(student, teacher) if beta else _kl(teacher, student)
        mixed = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
        return beta * _kl(teacher, mixed) + (1 - beta) * _kl(student, mixed)

    both = logits, taught(rows)
    return Operation.apply(lambda: meaning(*both), meaning, *both)


def _kl(logprobs: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vecdot(logprobs.exp(), logprobs - others)
