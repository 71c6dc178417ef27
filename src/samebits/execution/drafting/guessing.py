"""Turns a drafting model's output into drafts."""

from ...backends.base import Draw, Tensor
from ..runner import Runner
from .base import Job


def guess(runner: Runner, jobs: list[Job], hidden: Tensor, vocab: int) -> None:
    """Add one draft to each job. The noise is the target's own, so like models pick alike."""
    draws = [_within(job.sampler.draw(job.span.seq, job.drafts), vocab) for job in jobs]
    tokens = runner.backend.sample(runner.logits(hidden), vocab, draws)
    for job, token in zip(jobs, tokens, strict=True):
        job.add(token)


def _within(draw: Draw, vocab: int) -> Draw:
    """Models that share a tokenizer may still pad their vocabularies differently."""
    if draw.edits is None:
        return draw
    return draw._replace(edits=draw.edits[draw.edits["token"] < vocab])
