"""Log-softmax on the device. Only the entries that were asked for come back."""

from collections import abc

import numpy as np
import torch
import triton.language as tl

from ...draws import Score
from ..runtime.jit import kernel
from ..runtime.queue import LazyTensor, Queue
from .ranking import HIGHEST, best_below, count_from, read, row_options, token_of


def score(
    queue: Queue, logits: LazyTensor, vocab: int, tokens: abc.Sequence[int], top: int
) -> list[Score]:
    def work(chosen: torch.Tensor) -> torch.Tensor:
        out = queue.device.empty(len(tokens), top + 1, 2, dtype=torch.int32)
        options = row_options(vocab, logits.data.shape[1])
        queue.device.launch(score_row, (len(tokens),), logits.data, chosen, out, top, **options)
        return out

    found = queue.fetch(work, np.array(tokens, np.int32))
    rows = zip(found[..., 0].tolist(), found.view(np.float32)[..., 1].tolist(), strict=True)
    return [Score(logprobs[0], ids[0], ids[1:], logprobs[1:]) for ids, logprobs in rows]


@kernel
def score_row(
    logits: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    top: tl.int32,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Writes pairs: the token's rank and logprob, then the id and logprob of each of the best."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    out += row * (top + 1) * 2
    best = best_below(logits, tl.full((), HIGHEST, tl.int64), VOCAB, LANES)
    peak = read(logits, token_of(best), VOCAB)[0]
    totals = tl.full((LANES,), 0, tl.float32)
    for start in range(0, VOCAB, LANES):
        token = start + tl.arange(0, LANES)
        # Not through `read`, so that a NaN shows.
        totals += tl.exp(tl.load(logits + token, token < VOCAB, float("-inf")) - peak)
    normaliser = tl.log(tl.sum(totals, 0))

    value, sort_key = read(logits, tl.load(tokens + row), VOCAB)
    tl.store(out, count_from(logits, sort_key, VOCAB, LANES))
    tl.store(out + 1, (value - peak - normaliser).to(tl.int32, bitcast=True))
    place = 1
    while place <= top:
        if place > 1:
            best = best_below(logits, best, VOCAB, LANES)
        logprob = read(logits, token_of(best), VOCAB)[0] - peak - normaliser
        tl.store(out + 2 * place, token_of(best))
        tl.store(out + 2 * place + 1, logprob.to(tl.int32, bitcast=True))
        place += 1
