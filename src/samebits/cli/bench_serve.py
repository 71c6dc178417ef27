"""`samebits bench serve`: a load generator for any OpenAI-style server."""

import itertools
import json
import os
import random
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from .. import checks

# Common words, so that nearly every tokenizer makes one token of each.
WORDS = "the of and to in that it was for on are as with they at be this from have or by one had"


@dataclass
class Timing:
    sent: float = 0.0
    chunks: list[float] = field(default_factory=list)  # when each piece of text arrived
    usage: dict[str, Any] = field(default_factory=dict)


class Endpoint:
    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            checks.refuse("url", "an http or https address", url)
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.model = model or json.load(self._open("/models"))["data"][0]["id"]

    def complete(self, prompt: Any, max_tokens: int, timing: Timing | None = None) -> Timing:
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        timing = timing or Timing()
        timing.sent = time.perf_counter()
        with self._open("/completions", body) as response:
            for line in response:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    chunk = json.loads(line[5:])
                    if "error" in chunk:
                        raise ValueError(f"the server failed in mid-stream: {chunk['error']}")
                    if chunk.get("choices"):
                        timing.chunks.append(time.perf_counter())
                    timing.usage = chunk.get("usage") or timing.usage
        if not timing.chunks:
            raise ValueError(f"{self._base}/completions did not stream any tokens")
        return timing

    def _open(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(
                urllib.request.Request(self._base + path, data, self._headers), timeout=600
            )
        except urllib.error.HTTPError as error:
            detail = error.read(500).decode(errors="replace")
            raise ValueError(f"{self._base}{path} answered {error.code}: {detail}") from None
        except urllib.error.URLError as error:
            raise ValueError(f"cannot reach {self._base}: {error.reason}") from None


def random_text(words: int) -> str:
    return " ".join(random.choices(WORDS.split(), k=words))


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
    counts = {"requests": requests, "concurrency": concurrency, "output_tokens": output_tokens}
    for name, value in (counts | {"prompt_tokens": prompt_tokens}).items():
        checks.integer(name, value, 1)
    endpoint = Endpoint(url, model, api_key or os.environ.get("OPENAI_API_KEY"))
    prompts, began = [random_text(prompt_tokens) for _ in range(requests)], time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        timings = list(pool.map(lambda prompt: endpoint.complete(prompt, output_tokens), prompts))
    seconds = time.perf_counter() - began

    generated = sum(x.usage.get("completion_tokens", len(x.chunks)) for x in timings)
    prompted = sum(x.usage.get("prompt_tokens", prompt_tokens) for x in timings)
    report = {
        "requests/s": requests / seconds,
        "output tokens/s": generated / seconds,
        "total tokens/s": (generated + prompted) / seconds,
    }
    latencies = {
        "first token": [x.chunks[0] - x.sent for x in timings],
        "between tokens": [b - a for x in timings for a, b in itertools.pairwise(x.chunks)],
    }
    for (name, values), percent in itertools.product(latencies.items(), (50, 99)):
        if values:
            report[f"{name} p{percent} ms"] = 1000 * float(np.percentile(values, percent))
    if as_json:
        print(json.dumps({name: round(value, 2) for name, value in report.items()}))
    else:
        print("\n".join(f"{name:<24}{value:10.1f}" for name, value in report.items()))
