"""`samebits generate`."""

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..outputs import Logprobs, RequestOutput
from ..params import SamplingParams
from .flags import EngineFlags, ModelName, SamplingFlags, open_llm, sampling_params

if TYPE_CHECKING:
    from ..llm import LLM, Prompt


def generate(
    model: ModelName,
    prompt: str,
    /,
    *,
    raw: bool = False,
    sampling: SamplingFlags = None,
    engine: EngineFlags = None,
) -> None:
    """Stream the answer to one prompt.

    Parameters
    ----------
    prompt
        A user message, or the text to continue if the model has no chat template.
    raw
        Continue the prompt as it is, without the chat template.
    """
    if not prompt:
        raise ValueError("the prompt is empty")
    with open_llm(model, engine) as llm:
        chats = llm._template.present and not raw
        request = llm._render([{"role": "user", "content": prompt}]) if chats else prompt
        stream_answer(llm, request, sampling_params(llm, sampling))


def stream_answer(llm: "LLM", prompt: "Prompt", params: SamplingParams) -> RequestOutput:
    """Print the first choice as it grows, then any others, any logprobs and the speed."""
    began = time.perf_counter()
    llm.engine.add_request("answer", prompt, params)
    shown, first, early = 0, 0.0, 0
    try:
        while llm.engine.has_unfinished_requests():
            for output in llm.engine.step():
                tokens = sum(len(choice.token_ids) for choice in output.outputs)
                if not early:
                    first, early = time.perf_counter(), tokens
                print(output.outputs[0].text[shown:], end="", flush=True)
                shown = len(output.outputs[0].text)
    finally:
        llm.engine.abort_request("answer")
    rate = (
        f", {(tokens - early) / (time.perf_counter() - first):.1f} tokens/s"
        if tokens > early
        else ""
    )
    print()
    for choice in output.outputs[1:]:
        print(f"\n--- choice {choice.index} ---\n{choice.text}")
    _print_logprobs("prompt", output.prompt_logprobs)
    for choice in output.outputs:
        _print_logprobs(f"choice {choice.index}", choice.logprobs)
    cut = ", cut at the length limit" if output.outputs[0].finish_reason == "length" else ""
    timing = f"{tokens} tokens, the first after {first - began:.2f} s{rate}"
    print(f"[{timing}, seed {output.seed}{cut}]", file=sys.stderr)
    return output


def _print_logprobs(title: str, positions: Sequence[Logprobs | None] | None) -> None:
    if positions is not None:
        print(f"\n--- logprobs of {title} ---")
        for entries in filter(None, positions):
            print("  ".join(f"{x.decoded_token!r} {x.logprob}" for x in entries.values()))
