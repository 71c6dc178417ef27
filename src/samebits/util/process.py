"""Settings for processes that samebits starts. They are never applied to the user's process."""

import gc
import logging
import sys


def log_to_stderr() -> None:
    logger = logging.getLogger("samebits")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)


def shorten_pauses() -> None:
    """Shorten the interpreter's pauses, which streams wait for.

    Call this once everything is loaded.
    """
    gc.collect()
    gc.freeze()  # a full collection would walk every imported module's objects, with the GIL held
    sys.setswitchinterval(0.001)  # how long a stream waits for a busy thread at each system call
