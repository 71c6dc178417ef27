"""`samebits bench`."""

import json
import statistics
from typing import Annotated

from cyclopts import App, Parameter

from ..util import checks
from .flags import EngineFlags, ModelName, open_llm

bench = App(name="bench", help="Measure speed.")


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

    Prompts are random tokens. Decoding is greedy, or sampled if the engine speculates.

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
    from ..tools.bench import decode_rate, prefill_rate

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


@bench.command
def serve(
    *,
    url: str = "http://127.0.0.1:8000",
    model: str | None = None,
    api_key: str | None = None,
    requests: int = 32,
    concurrency: int = 16,
    prompt_tokens: int = 128,
    output_tokens: int = 64,
    as_json: Annotated[bool, Parameter(name="--json", negative=())] = False,
) -> None:
    """Load an OpenAI-style server with streamed completions; report throughput and latency.

    Parameters
    ----------
    model
        Default: the first that the server lists.
    api_key
        Default: OPENAI_API_KEY.
    prompt_tokens
        Words in each random prompt, which are about one token each.
    as_json
        Print one JSON object in place of the table.
    """
    from ..tools.bench import measure_server
    from ..tools.endpoint import Endpoint

    counts = {"requests": requests, "concurrency": concurrency, "output_tokens": output_tokens}
    for name, value in (counts | {"prompt_tokens": prompt_tokens}).items():
        checks.integer(name, value, 1)
    endpoint = Endpoint(url, model, api_key)
    report = measure_server(endpoint, **counts, prompt_tokens=prompt_tokens)
    if as_json:
        print(json.dumps({name: round(value, 2) for name, value in report.items()}))
    else:
        print("\n".join(f"{name:<24}{value:10.1f}" for name, value in report.items()))
