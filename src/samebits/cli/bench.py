"""`samebits bench`."""

import json
import random
import statistics
import time
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from ..params import SamplingParams
from ..util import checks
from .bench_serve import serve
from .flags import EngineFlags, ModelName, open_llm

if TYPE_CHECKING:
    from ..llm import LLM

bench = App(name="bench", help="Measure speed.")
bench.command(serve)


@bench.default
def engine_speed(
    model: ModelName,
    /,
    *,
    prompt_tokens: int = 512,
    context: int = 128,
    batch: Annotated[tuple[int, ...], Parameter(consume_multiple=True, negative=())] = (1, 4, 16),
    steps: int = 20,
    repeats: int = 3,
    as_json: Annotated[bool, Parameter(name="--json", negative=())] = False,
    engine: EngineFlags = None,
) -> None:
    """Measure prefill and decode through the whole engine, in tokens a second.

    Parameters
    ----------
    prompt_tokens
        Length of the prompt whose prefill is timed.
    context
        Length of each prompt before decoding is timed.
    batch
        Numbers of sequences to decode at once.
    steps
        Decode steps to take the median of.
    repeats
        Prefills to take the median of.
    as_json
        Print one JSON object in place of the table.
    """
    for name, value in {"steps": steps, "repeats": repeats, "batch": min(batch)}.items():
        checks.integer(name, value, 1)
    with open_llm(model, engine) as llm:
        prefill_rate(llm, min(prompt_tokens, 32))  # loads the kernels
        rates = {
            "prefill": statistics.median(prefill_rate(llm, prompt_tokens) for _ in range(repeats))
        }
        rates |= {f"decode {size}": decode_rate(llm, size, context, steps) for size in batch}
    if as_json:
        print(json.dumps({name: round(rate, 1) for name, rate in rates.items()}))
    else:
        for name, rate in rates.items():
            label = f"prefill {prompt_tokens}" if name == "prefill" else name
            print(f"{label:<14}{rate:10.1f} tokens/s")


def random_prompt(llm: "LLM", length: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.choices(range(llm.engine._loaded.info.vocab), k=length)}


def prefill_rate(llm: "LLM", length: int) -> float:
    prompt, began = random_prompt(llm, length), time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
    return length / (time.perf_counter() - began)


def decode_rate(llm: "LLM", size: int, context: int, steps: int) -> float:
    engine, lengths = llm.engine, dict.fromkeys(map(str, range(size)), 0)
    params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
    for request_id in lengths:
        engine.add_request(request_id, random_prompt(llm, context), params)
    seconds: list[float] = []
    tokens = 0
    while len(seconds) < steps:
        before, all_decoding, began = (
            sum(lengths.values()),
            all(lengths.values()),
            time.perf_counter(),
        )
        outputs = engine.step()
        elapsed = time.perf_counter() - began
        if any(output.finished for output in outputs):
            raise ValueError(
                f"these limits do not let {size} sequences decode {steps} steps together"
            )
        lengths |= {output.request_id: len(output.outputs[0].token_ids) for output in outputs}
        if all_decoding:
            seconds.append(elapsed)
            tokens += sum(lengths.values()) - before
    engine.abort_request(lengths)
    return tokens / steps / statistics.median(seconds)
