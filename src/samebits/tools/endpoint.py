"""A small client for any OpenAI-style server."""

import json
import os
import time
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any

from ..util import checks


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
        if api_key := api_key or os.environ.get("OPENAI_API_KEY"):
            self._headers["Authorization"] = f"Bearer {api_key}"
        try:
            self.model = model or self._json("/models")["data"][0]["id"]
        except (LookupError, TypeError):
            raise ValueError(f"{self._base}/models lists no model; name one") from None

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._json(path, {"model": self.model} | body)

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

    def _json(self, path: str, body: Any = None) -> Any:
        with self._open(path, body) as response:
            try:
                return json.load(response)
            except ValueError:
                raise ValueError(f"{self._base}{path} did not answer in JSON") from None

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
