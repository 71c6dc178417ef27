"""`samebits generate`."""

import sys
import time
from collections import abc
from typing import TYPE_CHECKING

from ..outputs import Logprobs, RequestOutput
from ..params import SamplingParams
from .flags import EngineFlagsBesideSampling, ModelName, SamplingFlags, open_llm, sampling_params

if TYPE_CHECKING:
    from ..intake.checked import CheckedRequest
    from ..llm import LLM


def generate(
    model: ModelName,
    prompt: str,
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
        A user message, or the text to continue if the model has no chat template.
    raw
        Continue the prompt as it is, without the chat template.
    """
    if not prompt:
        raise ValueError("the prompt is empty")
    with open_llm(model, engine) as llm:
        intake, params = llm.engine.intake, sampling_params(llm, sampling)
        if intake.template.present and not raw:
            stream_reply(llm, [{"role": "user", "content": prompt}], params)
        else:
            _stream(llm, intake.check(prompt, params))


def stream_reply(llm: "LLM", messages: list[dict[str, str]], params: SamplingParams) -> str:
    from ..chat.turn import ChatTurn  # `--help` should not wait for a template engine

    chat = llm.engine.intake.check_chat(ChatTurn(messages=messages), params)
    return _stream(llm, chat.request).outputs[0].text


def _stream(llm: "LLM", request: "CheckedRequest") -> RequestOutput:
    """Print the first choice as it grows, then any others, any logprobs and the speed."""
    began = time.perf_counter()
    llm.engine.submit([llm.engine.build("answer", request)])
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
    rate = ""
    if tokens > early:
        rate = f", {(tokens - early) / (time.perf_counter() - first):.1f} tokens/s"
    print()
    for choice in output.outputs[1:]:
        print(f"\n--- choice {choice.index} ---\n{choice.text}")
    _print_logprobs("prompt", output.prompt_logprobs)
    for choice in output.outputs:
        _print_logprobs(f"choice {choice.index}", choice.logprobs)
    cut = ", cut at the length limit" if output.outputs[0].finish_reason == "length" else ""
    timing = f"{tokens} tokens, the first after {first - began:.2f} s{rate}"
    noise = f"noise key {output.noise_key}" if output.seed is None else f"seed {output.seed}"
    print(f"[{timing}, {noise}{cut}]", file=sys.stderr)
    return output


def _print_logprobs(title: str, positions: abc.Sequence[Logprobs | None] | None) -> None:
    if positions is not None:
        print(f"\n--- logprobs of {title} ---")
        for entries in filter(None, positions):
            print("  ".join(f"{x.decoded_token!r} {x.logprob}" for x in entries.values()))
