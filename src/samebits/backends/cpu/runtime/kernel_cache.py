"""Keeps compiled kernels on disk. Whatever goes wrong there costs a compile and nothing more."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from ....util.files import cache_folder

log = logging.getLogger(__name__)

DIGEST_BYTES = 8


class KernelFile:
    """Stands in for Numba's cache, which would run damaged machine code as it finds it.

    The file is a checksum, and then the pickled kernel.
    """

    def __init__(self, function: Callable[..., None], parameters: tuple[str, ...]) -> None:
        identity = repr((function.__module__, function.__qualname__, parameters))
        self._path = _folder() / f"{function.__name__}-{_digest(identity.encode()).hex()}.kernel"

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own cache imports the whole compiler here, which slows every start. Kernels
        # do not use Numba's runtime, so their machine code loads without it.
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        checksum, pickled = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
        if checksum != self._checksum(pickled):
            log.warning("%s is damaged; compiling it again", self._path)
            return None
        return CompileResult._rebuild(context, *pickle.loads(pickled))

    def save_overload(self, signature: Any, result: Any) -> None:
        assert not result.library.has_dynamic_globals, "it holds addresses of this process"
        pickled = serialize.dumps(result._reduce())
        draft = self._path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(self._checksum(pickled) + pickled)
            draft.replace(self._path)  # other processes see all of the file or none
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            _warn_once(draft.parent, error.strerror)

    def _checksum(self, pickled: bytes) -> bytes:
        """A kernel file's checksum.

        It covers the file's name too, so that an intact file in the wrong place fails.
        """
        return _digest("/".join(self._path.parts[-2:]).encode() + pickled)


@functools.cache
def _warn_once(folder: Path, cause: str | None) -> None:
    log.warning("Kernels cannot be kept in %s (%s); set SAMEBITS_CACHE_DIR", folder, cause)


@functools.cache
def _folder() -> Path:
    """The kernel cache's folder, named after the CPU, the compiler and all kernel sources."""
    cpu = Path(__file__).parents[1]
    # Kernels share constants with the back-end interface.
    files = [*cpu.rglob("*.py"), *cpu.parent.glob("*.py")]
    sources = [path.read_bytes() for path in sorted(files)]
    target: Any = cpu_target.target_context.codegen().magic_tuple()
    tools = (target, numba.__version__, sys.implementation.cache_tag)
    key = _digest(b"".join(sources) + repr(tools).encode()).hex()
    path = cache_folder() / key
    if not os.path.exists(path):
        log.info("Compiling kernels for this CPU; later runs reuse them")
    return path


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()
