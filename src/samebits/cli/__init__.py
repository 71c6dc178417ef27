"""The `samebits` command. Its files hold subcommands, and three hold their flags."""

import io
import os
import sys

from cyclopts import App

from ..util.process import log_to_stderr
from ..util.terminal import one_line
from ..version import VERSION
from .audit import audit
from .bench import bench
from .chat import chat
from .compare import compare
from .episodes import diff, episodes, forget, show
from .generate import generate
from .replay import fork, replay
from .run_batch import run_batch
from .serve import serve
from .spellings import plain_arguments
from .timeline import timeline
from .verify import verify

app = App(
    name="samebits",
    help="LLM inference whose answers never depend on how they were scheduled.",
    version=VERSION,
    suppress_keyboard_interrupt=False,
)
MODEL_COMMANDS = (generate, chat, serve, run_batch, audit, compare, verify, bench)
RECORD_COMMANDS = (episodes, show, replay, fork, diff, forget)
for command in (*MODEL_COMMANDS, timeline, *RECORD_COMMANDS):
    app.command(command)


def main() -> None:
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(plain_arguments(app, sys.argv[1:]))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ValueError, OSError, MemoryError) as error:
        lines = str(error or "out of memory").split("\n")
        sys.exit("error: " + "\n".join(map(one_line, lines)))
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)
