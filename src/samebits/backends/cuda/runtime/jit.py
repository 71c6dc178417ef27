"""What all kernels share."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but with one binary for all values of the integer arguments.

    Triton would compile another for 1 and for multiples of 16, and might order its sums anew.
    """
    integers = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=integers)


def power_of_two(count: int, least: int = 1) -> int:
    return max(1 << max(count - 1, 0).bit_length(), least)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@triton.jit
def put(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Round float32 to the type in memory and store it. Float16 saturates, but keeps a NaN."""
    if pointers.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -65504.0, 65504.0, tl.PropagateNan.ALL)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
