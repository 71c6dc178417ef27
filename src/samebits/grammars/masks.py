"""Sets of tokens as bit masks."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ..util.integers import ceil_div

Mask = NDArray[np.int32]


def to_mask(tokens: Collection[int], vocab: int) -> Mask:
    ids = np.fromiter(tokens, np.int64, len(tokens))
    allowed = np.zeros(ceil_div(vocab, 32) * 32, bool)
    allowed[ids[ids < vocab]] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)
