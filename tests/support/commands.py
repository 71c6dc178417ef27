"""The command line, in a process of its own."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "samebits"]


def samebits(*arguments, typed=""):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], input=typed, capture_output=True, text=True
    )
