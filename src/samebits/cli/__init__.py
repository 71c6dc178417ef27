"""The `samebits` command. Most files hold subcommands, and the others read or print for them."""

import io
import os
import sys
from typing import Any

from cyclopts import App, Group

from ..util.logs import log_to_stderr
from ..util.terminal import one_line
from ..version import VERSION
from .audit import audit
from .bench import bench
from .chat import chat
from .compare import compare
from .downloads import list_downloads, prepare, pull, rm
from .episodes import diff, episodes, forget, show
from .generate import generate
from .replay import fork, replay
from .run_batch import run_batch
from .serve import serve
from .spellings import plain_arguments
from .timeline import timeline
from .train_drafter import train_drafter
from .verify import verify

app = App(
    name="samebits",
    help="LLM inference whose answers never depend on how they were scheduled.",
    version=VERSION,
    suppress_keyboard_interrupt=False,
)
GROUPS: dict[str, tuple[Any, ...]] = {
    "Run a model": (generate, chat, serve, run_batch, train_drafter),
    "Downloads": (pull, prepare, list_downloads, rm),
    "Recorded episodes": (episodes, show, replay, fork, diff, forget),
    "Check and measure": (compare, audit, verify, bench, timeline),
}
for title, commands in GROUPS.items():
    group = Group.create_ordered(title)
    for place, command in enumerate(commands):
        app.command(command, name="list" if command is list_downloads else None)
        added = app[list(app)[-1]]
        added.group, added.sort_key = group, place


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
