"""Settings for a process of our own. They are not for one that belongs to the user."""

import gc
import logging
import sys


def log_to_stderr() -> None:
    logger = logging.getLogger("samebits")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)


def shorten_pauses() -> None:
    """Those of the interpreter, which streams wait for. Call it once all is loaded."""
    gc.collect()
    gc.freeze()  # a full collection would walk every imported module's objects, with the GIL held
    sys.setswitchinterval(0.001)  # a stream waits so long for each busy thread, at each system call
