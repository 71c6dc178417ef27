"""Text for a terminal. Other people's text stays text there."""

import re
import sys

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def one_line(text: object) -> str:
    """A text with an escape in place of each character that a terminal would act on or hide."""
    if (shown := str(text)).isprintable():
        return shown
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in shown)


def print_answer(text: str) -> None:
    """Print a model's text at once. A terminal gets control characters as escapes."""
    shown = CONTROL.sub(lambda match: one_line(match[0]), text) if sys.stdout.isatty() else text
    print(shown, end="", flush=True)


def quoted(text: str, indent: str = "") -> str:
    """A text of several lines, each behind a bar, so that none can pass for the program's own."""
    return "\n".join(f"{indent}| {one_line(line.expandtabs(4))}" for line in text.split("\n"))


def counted(count: int, noun: str) -> str:
    """Such as "1 step" or "2 steps"."""
    return f"{count} {noun}{'s' * (count != 1)}"
