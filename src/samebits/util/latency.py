"""Keeps the interpreter's own pauses short, in a process that serves streams."""

import gc
import sys


def shorten_pauses() -> None:
    """Call it once all is loaded. It is not for a process that belongs to the user."""
    gc.collect()
    gc.freeze()  # a full collection would walk every imported module's objects, with the GIL held
    sys.setswitchinterval(0.001)  # a stream waits so long for each busy thread, at each system call
