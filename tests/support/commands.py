"""The command line, in a process of its own or in this one."""

import contextlib
import io
import subprocess
import sys

from samebits.cli import app
from samebits.cli.spellings import plain_arguments

COMMAND = [sys.executable, "-m", "samebits"]


def samebits(*arguments, typed=""):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], input=typed, capture_output=True, text=True
    )


def in_process(*arguments):
    """A command's exit status and output, without the cost of a process. Errors are raised."""
    status = 0
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            app(plain_arguments(app, list(map(str, arguments))), exit_on_error=False)
        except SystemExit as ending:
            status = ending.code or 0
    return status, printed.getvalue()
