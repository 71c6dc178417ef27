"""Starts samebits' own processes. Their settings are never applied to the user's process."""

import gc
import os
import subprocess
import sys
from typing import Any


def start_python(code: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run code in a new interpreter that finds the same modules.

    Unlike `multiprocessing`, this does not run the user's script again.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    return subprocess.Popen([sys.executable, "-P", "-c", code], env=environment, **options)


def shorten_pauses() -> None:
    """Shorten the interpreter's pauses, which streams wait for.

    Call this once everything is loaded.
    """
    gc.collect()
    gc.freeze()  # a full collection would walk every imported module's objects, with the GIL held
    sys.setswitchinterval(0.001)  # how long a stream waits for a busy thread at each system call
