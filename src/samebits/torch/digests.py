"""Tells which of a trainer's tensors have changed, without taking them off their device.

Version counters would miss what is written through `.data`, as some optimisers do.
"""

from functools import cache

import torch
import xxhash

RUN = 1 << 20  # how many bytes share one pair of checksums


def digest(tensor: torch.Tensor) -> bytes:
    raw = tensor.detach().flatten().view(torch.uint8)
    return xxhash.xxh3_128_digest((raw if raw.is_cpu else _checksums(raw).cpu()).numpy().data)


def _checksums(raw: torch.Tensor) -> torch.Tensor:
    """Two sums of each run's bytes under random 64-bit weights, which wrap around.

    A change goes unnoticed with a probability below 2**-110.
    """
    weights = _weights(raw.device)
    return torch.stack([(weights[:, : len(run)] * run).sum(1) for run in raw.split(RUN)])


@cache
def _weights(place: torch.device) -> torch.Tensor:
    limits, random = torch.iinfo(torch.int64), torch.Generator().manual_seed(0)
    return torch.randint(limits.min, limits.max, (2, RUN), generator=random).to(place)
