"""Compiles kernels for this CPU on first use."""

import functools
from collections.abc import Callable
from typing import Any

from numba import njit, types
from numba.core.ccallback import CFunc
from numba.extending import register_jitable

from .codegen import PointerType
from .kernel_cache import KernelFile

# The decorator for a function that kernels call. It is compiled into each of them.
helper = register_jitable(error_model="numpy", _nrt=False, forceinline=True)
# The decorator for a large function with one caller. It is inlined there, so it is compiled only
# once.
section = njit(inline="always")


@functools.cache
def compiled(function: Callable[..., None], parameters: tuple[str, ...]) -> Any:
    """`function` as C code. Each parameter is "int" or the dtype that a pointer points to."""
    arguments = tuple(types.int64 if name == "int" else PointerType(name) for name in parameters)
    kernel = CFunc(function, (arguments, types.void), {}, {"error_model": "numpy", "_nrt": False})
    kernel._cache = KernelFile(function, parameters)  # type: ignore[attr-defined]
    kernel.compile()
    return kernel
