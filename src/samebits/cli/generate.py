"""`samebits generate`."""

import os
import select
import stat
import sys

from .answers import stream_answer, stream_reply
from .flags import EngineFlagsBesideSampling, ModelName, SamplingFlags, open_llm, sampling_params

MOST_CHARACTERS = 64_000_000  # of standard input
PATIENCE_SECONDS = 2  # before a silent pipe is mentioned


def generate(
    model: ModelName,
    prompt: str | None = None,
    /,
    *,
    raw: bool = False,
    sampling: SamplingFlags = None,
    engine: EngineFlagsBesideSampling = None,
) -> None:
    """Stream the answer to one prompt.

    Parameters
    ----------
    prompt
        A user message, or the text to continue if the model has no chat template. Text that is
        piped in follows it, or takes its place.
    raw
        Continue the prompt as it is, without the chat template.
    """
    parts = [_read_input()] if prompt in (None, "-") else [prompt, _is_piped() and _read_input()]
    if not (prompt := "\n\n".join(part for part in parts if part)):
        raise ValueError("the prompt is empty")
    with open_llm(model, engine) as llm:
        intake, params = llm.engine.intake, sampling_params(llm, sampling)
        if intake.template.present and not raw:
            stream_reply(llm, params, [{"role": "user", "content": prompt}])
        else:
            stream_answer(llm, intake.check(prompt, params))


def _is_piped() -> bool:
    """Whether a shell has redirected standard input. Python has no `stdin` if it is closed."""
    mode = os.fstat(0).st_mode if sys.stdin else 0
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _read_input() -> str:
    """Standard input, less the line breaks at its end, which a shell's $(...) drops too."""
    if not select.select([0], [], [], 0 if os.isatty(0) else PATIENCE_SECONDS)[0]:
        print("Reading standard input to its end; </dev/null gives none.", file=sys.stderr)
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as file:
            text = file.read(MOST_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text") from None
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"standard input has more than {MOST_CHARACTERS:,} characters")
    return text.rstrip("\n")
