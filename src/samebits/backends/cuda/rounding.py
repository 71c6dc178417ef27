"""Rounds floating-point weights to the engine's own formats, by the CPU back end's rule."""

import torch

from ..blocks import BLOCK, BlockFormat

SHIFTS = {8: (0,), 4: (0, 1, 2, 3, 4, -1, -2, -3, -4)}  # quarters of a level that are tried


def quantize(rows: torch.Tensor, form: BlockFormat) -> dict[str, torch.Tensor]:
    """Codes and scales. A block's largest weight goes near the lowest level, wherever the squared
    error is least.
    """
    blocks, most = rows.float().unflatten(1, (-1, BLOCK)), 2 ** (form.bits - 1)

    def levels_at(factors: torch.Tensor) -> torch.Tensor:
        return (blocks * factors).clamp(-most, most - 1).round()

    high, low = blocks.amax(2, keepdim=True), blocks.amin(2, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    best, best_fit = -extreme / most, torch.zeros_like(extreme)
    for shift in SHIFTS[form.bits]:
        levels = levels_at(-(most + shift / 4) / extreme)
        overlap, norm = _sum(blocks * levels), _sum(levels * levels)
        is_better = overlap * overlap > best_fit * norm * 1.00001  # a tie is no gain
        best = torch.where(is_better, overlap / norm, best)
        best_fit = torch.where(is_better, overlap * overlap / norm, best_fit)
    scales = best.to(torch.bfloat16)
    levels = levels_at(torch.where(scales != 0, 1 / scales.float(), 0))
    codes = (levels + form.zero).to(torch.int8).view(torch.uint8)
    return {"codes": codes.flatten(1), "scales": scales.flatten(1)}


def _sum(blocks: torch.Tensor) -> torch.Tensor:
    """Sum blocks by halves. PyTorch's own order depends on how many rows come at once."""
    while blocks.shape[2] > 1:
        left, right = blocks.chunk(2, 2)
        blocks = left + right
    return blocks
