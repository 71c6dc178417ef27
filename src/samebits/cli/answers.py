"""Prints an answer while it grows."""

import sys
import time
from collections import abc
from typing import TYPE_CHECKING

from ..outputs import Logprobs, RequestOutput
from ..params import SamplingParams
from ..util.terminal import print_answer

if TYPE_CHECKING:
    from ..intake.checked import CheckedRequest
    from ..llm import LLM

Messages = list[dict[str, str]]


def stream_reply(llm: "LLM", params: SamplingParams, messages: Messages) -> str:
    from ..chat.turn import ChatTurn  # `--help` should not wait for a template engine

    chat = llm.engine.intake.check_chat(ChatTurn(messages=messages), params)
    return stream_answer(llm, chat.request).outputs[0].text


def stream_answer(llm: "LLM", request: "CheckedRequest") -> RequestOutput:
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
                print_answer(output.outputs[0].text[shown:])
                shown = len(output.outputs[0].text)
    finally:
        llm.engine.abort_request("answer")
    rate = ""
    if tokens > early:
        rate = f", {(tokens - early) / (time.perf_counter() - first):.1f} tokens/s"
    print()
    for choice in output.outputs[1:]:
        print_answer(f"\n--- choice {choice.index} ---\n{choice.text}\n")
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
