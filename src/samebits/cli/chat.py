"""`samebits chat`."""

import contextlib
import sys

from .flags import EngineFlagsBesideSampling, ModelName, SamplingFlags, open_llm, sampling_params
from .generate import stream_reply


def chat(
    model: ModelName,
    /,
    *,
    system: str | None = None,
    sampling: SamplingFlags = None,
    engine: EngineFlagsBesideSampling = None,
) -> None:
    """Talk with a model. Ctrl-C stops an answer; /clear starts afresh; /exit or Ctrl-D leaves.

    Parameters
    ----------
    system
        The system prompt.
    """
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)

    opening = [{"role": "system", "content": system}] if system else []
    with open_llm(model, engine) as llm, contextlib.suppress(EOFError):
        llm.engine.intake.template.source()  # raises now if there is no template
        params, history = sampling_params(llm, sampling), opening
        print("Ctrl-C stops an answer, /clear starts afresh, /exit leaves.", file=sys.stderr)
        while (line := input("> ").strip()) != "/exit":
            if line == "/clear":
                history = opening
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    answer = stream_reply(llm, asked, params)
                    history = [*asked, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    print("\n[stopped; this turn is forgotten]", file=sys.stderr)
                except ValueError as error:
                    print(f"error: {error}", file=sys.stderr)
