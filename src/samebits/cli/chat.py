"""`samebits chat`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from ..params import SamplingParams
from ..util.terminal import one_line, print_answer
from .answers import Messages, stream_reply
from .flags import (
    EngineFlagsBesideSampling,
    ModelName,
    SamplingFlags,
    given_sampling,
    open_llm,
    sampling_params,
)

if TYPE_CHECKING:
    from ..tools.endpoint import Endpoint

HELP = """/clear starts afresh, /exit or Ctrl-D leaves, and /help shows this.
Ctrl-C stops an answer, or drops what you have typed. Alt-Enter adds a line."""


def chat(
    model: ModelName | None = None,
    /,
    *,
    system: str | None = None,
    url: str | None = None,
    api_key: str | None = None,
    sampling: SamplingFlags = None,
    engine: EngineFlagsBesideSampling = None,
) -> None:
    """Talk with a model, here or on a server.

    Parameters
    ----------
    model
        A Hub id, a folder or a GGUF file. With --url, the served name; default: the first that
        can generate.
    system
        The system prompt.
    url
        Talk to this OpenAI-style server, in place of loading a model.
    api_key
        For --url. Default: OPENAI_API_KEY.
    """
    opening = [{"role": "system", "content": system}] if system else []
    if url:
        from ..intake.source import describe_params
        from ..tools.endpoint import Endpoint

        if engine:
            raise ValueError("engine flags cannot go with --url: the server has its own")
        given = given_sampling(sampling)
        fields = {k: x for k, x in describe_params(SamplingParams(**given)).items() if k in given}
        _converse(partial(_ask_server, Endpoint(url, model, api_key), given | fields), opening)
    elif model:
        with open_llm(model, engine) as llm:
            llm.engine.intake.template.source()  # raises now if there is no template
            _converse(partial(stream_reply, llm, sampling_params(llm, sampling)), opening)
    else:
        raise ValueError("give a model, or a server's --url")


def _converse(reply: Callable[[Messages], str], opening: Messages) -> None:
    print(HELP, file=sys.stderr)
    history = opening
    for line in map(str.strip, _typed_lines()):
        if line in ("/exit", "/quit", "/bye"):
            break
        elif line == "/clear":
            history = opening
        elif line in ("/help", "/?"):
            print(HELP, file=sys.stderr)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": reply(asked)}]
            except KeyboardInterrupt:
                print("\n[stopped; this turn is forgotten]", file=sys.stderr)
            except ValueError as error:
                print(f"error: {one_line(error)}", file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    """The user's turns. On a terminal a paste is one turn, and the history stays in memory."""
    read: Callable[[str], str] = input
    if sys.stdin.isatty() and sys.stdout.isatty():
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings

        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        read = PromptSession[str](key_bindings=keys, interrupt_exception=_Dropped).prompt
    with contextlib.suppress(EOFError):
        while True:
            with contextlib.suppress(_Dropped):
                yield read("> ")


class _Dropped(Exception):
    """Ctrl-C was pressed on a line that was being typed."""


def _ask_server(endpoint: "Endpoint", fields: dict[str, Any], messages: Messages) -> str:
    """Print the server's reasoning and its answer, and return the answer."""
    answer, shown = "", None
    for chunk in endpoint.stream("/chat/completions", fields | {"messages": messages}):
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta", {}) if not choice.get("index") else {}
            reasoning = delta.get("reasoning") or delta.get("reasoning_content")
            for kind, text in (("reasoning", reasoning), ("content", delta.get("content"))):
                if text:
                    print_answer("\n\n" * (shown not in (None, kind)) + text)
                    answer, shown = answer + text * (kind == "content"), kind
            if choice.get("finish_reason") == "length":
                print("\n[cut at the length limit]", end="", file=sys.stderr, flush=True)
    print()
    return answer
