"""The decorator and helpers that all kernels share."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but with one binary for all values of the integer arguments, and for all views:
    those pointers that come with a stride, as `x` does with `x_stride`.

    Triton would compile another for 1 and for multiples of 16, and might order its sums anew.
    """
    kinds = function.__annotations__
    return triton.jit(
        function,
        do_not_specialize=[name for name in kinds if kinds[name] is tl.int32],
        do_not_specialize_on_alignment=[name for name in kinds if f"{name}_stride" in kinds],
    )


def power_of_two(count: int, least: int = 1) -> int:
    return max(1 << max(count - 1, 0).bit_length(), least)


@triton.jit
def put(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Round float32 to the type in memory and store it. Float16 saturates, but keeps a NaN."""
    if pointers.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -65504.0, 65504.0, tl.PropagateNan.ALL)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
