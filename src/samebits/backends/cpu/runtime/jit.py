"""Compiles kernels for this CPU on first use and keeps them on disk."""

import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from .codegen import PointerType

log = logging.getLogger(__name__)

# A function that kernels call. It is compiled into each of them.
helper = register_jitable(error_model="numpy", _nrt=False, forceinline=True)


@functools.cache
def compiled(function: Callable[..., None], parameters: tuple[str, ...]) -> Any:
    """`function` as C code. Each parameter is "int" or the dtype that a pointer points to."""
    arguments = tuple(types.int64 if name == "int" else PointerType(name) for name in parameters)
    kernel = CFunc(function, (arguments, types.void), {}, {"error_model": "numpy", "_nrt": False})
    if root := _cache_root():
        # A folder for each signature: processes that share one of Numba's indexes can race.
        name = "-".join([function.__name__, _digest(repr(parameters).encode())])
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(root / name)
        try:
            kernel.enable_caching()
        finally:
            numba.config.CACHE_DIR = previous
    kernel.compile()
    return kernel


@functools.cache
def _cache_root() -> Path | None:
    """Keyed by the CPU and by all kernel sources, since Numba watches one file only."""
    cpu = Path(__file__).parents[1]
    files = [*cpu.rglob("*.py"), *cpu.parent.glob("*.py")]  # kernels share constants with those
    sources = [path.read_bytes() for path in sorted(files)]
    target: Any = cpu_target.target_context.codegen().magic_tuple()
    key = _digest(b"".join(sources) + repr((target, numba.__version__)).encode())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("SAMEBITS_CACHE_DIR") or Path(home, "samebits"), key)
    if not root.exists():
        log.info("Compiling kernels for this CPU; later runs reuse them")
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        log.warning("Kernels cannot be kept (%s); set SAMEBITS_CACHE_DIR to keep them", error)
        return None
    return root


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
