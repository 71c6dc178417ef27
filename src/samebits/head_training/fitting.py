"""Fits a head to its target's distributions."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.optim import AdamW, Muon, Optimizer
from tqdm import tqdm

from .answers import Answer
from .network import Network
from .workspace import replacing

DEPTH_WEIGHTS = (1.0, 0.6)  # of the losses of a first draft, and of a second
BATCH_POSITIONS = 2048
LEARNING_RATE, WARM_UP, COOL_DOWN = 3e-3, 0.03, 0.7  # the last two are shares of the steps
SAVE_SECONDS = 60


class Tables(NamedTuple):
    """What a head takes from its target."""

    embedded_tokens: Tensor  # in order: every token of the prompts and answers
    embedding: Tensor
    draft_tokens: Tensor
    unembedding: Tensor
    logit_cap: float | None


class Agreement(NamedTuple):
    """How a first draft compares with its target, within the head's vocabulary."""

    greedy: float  # how often their likeliest tokens are the same
    overlap: float  # the probability that their distributions share


class Fitter:
    def __init__(self, config: dict[str, Any], tables: Tables, sample: Answer, device: str) -> None:
        self._device, self._tables = device, tables
        self._unembedding = tables.unembedding.to(device)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.network = Network(config)
        self.network.fit_scales(sample.tapped[1:].float(), sample.hidden.float())
        self.network.to(device)
        capabilities = torch.cpu.get_capabilities()
        self._has_bfloat16 = device == "cuda" or bool(capabilities.get("avx512_bf16"))

    def fit(self, batches: list[list[Path]], checkpoint: Path) -> None:
        """Take a step for each batch, from where a checkpoint of the same run has stopped."""
        tokens = self._tables.draft_tokens.tolist()
        # Muon needs fewer steps, but it always multiplies in bfloat16. A run that moves to another
        # machine keeps its optimizer, since the saved state fits no other.
        first, uses_muon, states = 0, self._has_bfloat16, []
        if checkpoint.exists():
            saved = torch.load(checkpoint, self._device)
            saved_length, used_muon, saved_tokens = saved["run"]
            if (saved_length, saved_tokens) == (len(batches), tokens):
                first, uses_muon, states = saved["steps"], used_muon, saved["states"]
        optimizers = _optimizers_of(self.network, uses_muon)
        parts: list[Any] = [self.network, *optimizers]
        if states:
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
        run, saved_at = [len(batches), uses_muon, tokens], time.monotonic()
        with tqdm(desc="Training", total=len(batches), initial=first, smoothing=0.05) as bar:
            for step in range(first, len(batches)):
                overlap = self._step(optimizers, batches[step], (step + 0.5) / len(batches))
                bar.set_postfix_str(f"overlap {overlap:.0%}", refresh=False)
                bar.update()
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    states, saved_at = [x.state_dict() for x in parts], time.monotonic()
                    with replacing(checkpoint) as partial, partial.open("wb") as file:
                        torch.save({"run": run, "steps": step + 1, "states": states}, file)

    @torch.no_grad()
    def measure(self, batches: list[list[Path]]) -> Agreement:
        same, shared = [], []
        for batch in batches:
            theirs, ours = next(self._distributions(batch))
            same.append(theirs.argmax(1) == ours.argmax(1))
            shared.append(torch.minimum(theirs, ours.exp()).sum(1))
        return Agreement(*(torch.cat(x).float().mean().item() for x in (same, shared)))

    def _step(self, optimizers: list[Optimizer], batch: list[Path], progress: float) -> float:
        """Learn from one batch. The loss is the cross entropy, less the shared probability, which
        bounds how often a sampled draft is kept.
        """
        losses, overlaps = [], []
        for weight, (theirs, ours) in zip(DEPTH_WEIGHTS, self._distributions(batch), strict=True):
            overlaps.append(torch.minimum(theirs, ours.exp()).sum() / len(ours))
            losses.append(weight * (-(theirs * ours).sum() / len(ours) - 2 * overlaps[-1]))
        torch.stack(losses).sum().backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        rate = LEARNING_RATE * min(progress / WARM_UP, 1, (1 - progress) / COOL_DOWN)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        return overlaps[0].item()

    def _distributions(self, batch: list[Path]) -> Iterator[tuple[Tensor, Tensor]]:
        """The target's probabilities and the head's logprobs in the answers, for each depth."""
        answers, tables = list(map(Answer.read, batch)), self._tables

        def padded(parts: list[Tensor]) -> Tensor:
            return pad_sequence(parts, batch_first=True).to(self._device)

        places = [torch.searchsorted(tables.embedded_tokens, x.tokens[:-1]) for x in answers]
        embedded = padded([tables.embedding[x] for x in places])
        is_answer = padded([torch.arange(len(x.tapped)) >= x.prompt_length for x in answers])
        tapped = padded([x.tapped for x in answers]).float()
        with torch.autocast(self._device, torch.bfloat16, self._has_bfloat16):
            hidden = torch.cat([x.hidden for x in answers]).to(self._device).float()
            logits = (hidden @ self._unembedding.T).float()
            drafts = self.network(embedded, tapped, len(DEPTH_WEIGHTS))
            guesses = [x[is_answer] @ self._unembedding.T for x in drafts]
        if cap := tables.logit_cap:
            logits = cap * torch.tanh(logits / cap)
        theirs = logits.softmax(1)
        return ((theirs, x.log_softmax(1, torch.float32)) for x in guesses)


def _optimizers_of(network: Network, uses_muon: bool) -> list[Optimizer]:
    matrices = [x for x in network.parameters() if x.ndim == 2]
    vectors = [x for x in network.parameters() if x.ndim == 1]
    for_matrices = Muon(matrices, adjust_lr_fn="match_rms_adamw") if uses_muon else AdamW(matrices)
    return [AdamW(vectors, weight_decay=0), for_matrices]


def batches_of(lengths: dict[Path, int], epochs: int) -> list[list[Path]]:
    """Answers in shuffled batches. A batch has answers of like length, since it is padded."""
    shuffler, batches = random.Random(0), []
    for _ in range(epochs):
        epoch: list[list[Path]] = [[]]
        for path in sorted(lengths, key=lambda x: lengths[x] * shuffler.uniform(1, 1.3)):
            if sum(lengths[x] for x in epoch[-1]) >= BATCH_POSITIONS:
                epoch.append([])
            epoch[-1].append(path)
        shuffler.shuffle(epoch)
        batches += epoch
    return batches
