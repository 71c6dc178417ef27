"""Turns logits into the logprob of each row's token, as the sampler computes it."""

from collections import abc
from dataclasses import dataclass

import torch

from ..backends.draws import Draw
from ..engine.core import Engine
from ..grammars.masks import to_mask
from .bridge import bridge_to
from .operation import Operation


@dataclass(frozen=True, kw_only=True)
class Targets:
    tokens: list[int]
    masks: abc.Sequence[abc.Sequence[int]]  # an empty mask allows every token
    temperature: float
    banned: list[int]  # tokens that the checkpoint suppresses. A prompt may still hold them.

    def logprobs(self, engine: Engine, logits: torch.Tensor) -> torch.Tensor:
        def compute() -> torch.Tensor:
            vocab = logits.shape[1]
            usual = ~to_mask(self.banned, vocab) if self.banned else None
            allowed = (
                to_mask(mask, vocab) if mask else None if token in self.banned else usual
                for token, mask in zip(self.tokens, self.masks, strict=True)
            )
            draws = [Draw(0, self.temperature, 0, 1.0, 0.0, allowed=mask) for mask in allowed]
            with engine.turn():
                backend = engine.parts.weights.backend
                processed = backend.process(bridge_to(backend).from_torch(logits), vocab, draws)
                scores = backend.score(processed, vocab, self.tokens, 0)
            found = [score.logprob for score in scores]
            return torch.tensor(found, dtype=torch.float32, device=logits.device)

        def meaning(logits: torch.Tensor) -> torch.Tensor:
            return self._distributions(logits).gather(1, torch.tensor(self.tokens)[:, None])[:, 0]

        return Operation.apply(compute, meaning, logits)

    def entropies(self, logits: torch.Tensor, _: slice) -> torch.Tensor:
        """Each row's entropy. A rollout reports none to match, so PyTorch computes them."""

        def meaning(logits: torch.Tensor) -> torch.Tensor:
            logprobs = self._distributions(logits).clamp(min=torch.finfo(logits.dtype).min)
            return -torch.linalg.vecdot(logprobs.exp(), logprobs)

        return Operation.apply(lambda: meaning(logits), meaning, logits)

    def _distributions(self, logits: torch.Tensor) -> torch.Tensor:
        if self.banned:
            suppressed = torch.zeros_like(logits, dtype=torch.bool)
            suppressed[:, self.banned] = True
            suppressed[[token in self.banned for token in self.tokens]] = False
            logits = logits.masked_fill(suppressed, -torch.inf)
        if any(self.masks):
            excluded = torch.tensor([bool(mask) for mask in self.masks], device=logits.device)
            excluded = excluded[:, None].repeat(1, logits.shape[1])
            for row, mask in zip(excluded, self.masks, strict=True):
                row[list(mask)] = False
            logits = logits.masked_fill(excluded, -torch.inf)
        if self.temperature not in (0, 1):
            logits = logits / self.temperature
        return logits.log_softmax(1)
