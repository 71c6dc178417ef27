"""Starts samebits' own processes. Their settings are never applied to the user's process."""

import contextlib
import ctypes
import gc
import math
import os
import subprocess
import sys
from typing import Any

HANG_VARIABLE, HANG_SECONDS = "SAMEBITS_HANG_SECONDS", 300.0


def hang_seconds() -> float:
    """How long a process may make no progress before it is ended, or 0 for no limit."""
    text = os.environ.get(HANG_VARIABLE) or HANG_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise ValueError(
        f"{HANG_VARIABLE} must be a number of seconds, or 0 for no limit, not {text!r}"
    )


def child_environment() -> dict[str, str]:
    """The environment in which a new interpreter finds the same modules."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def start_python(code: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run code in a new interpreter that finds the same modules.

    Unlike `multiprocessing`, this does not run the user's script again.
    """
    return subprocess.Popen([sys.executable, "-P", "-c", code], env=child_environment(), **options)


def shorten_pauses() -> None:
    """Shorten the interpreter's pauses, which streams wait for.

    Call this once everything is loaded.
    """
    gc.collect()
    gc.freeze()  # a full collection would walk every imported module's objects, with the GIL held
    sys.setswitchinterval(0.001)  # how long a stream waits for a busy thread at each system call


def release_garbage() -> None:
    """Collect garbage, and give the free memory back to the system.

    glibc would keep that memory for the thread that allocated it, where no other thread reuses it.
    """
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
