"""A small client for any OpenAI-style server."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx2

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
        api_key = api_key or os.environ.get("OPENAI_API_KEY")
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=600,
            # A load test must not queue here, nor be sent down a connection that has just closed.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            follow_redirects=True,
        )
        self.models = [model] if model else self._list_models()
        self.model = self.models[0]

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._json("POST", path, {"model": self.model} | body)

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._open("POST", path, {"model": self.model, "stream": True} | body) as response:
            for event in httpx2.EventSource(response):
                if event.data.strip() not in ("", "[DONE]"):
                    if "error" in (chunk := json.loads(event.data)):
                        raise ValueError(f"the server failed in mid-stream: {chunk['error']}")
                    yield chunk

    def complete(self, prompt: Any, max_tokens: int, timing: Timing | None = None) -> Timing:
        # A greedy answer to a random prompt goes in circles, which would flatter any drafter.
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 1}
        body |= {"ignore_eos": True, "stream_options": {"include_usage": True}}
        timing = timing or Timing()
        timing.sent = time.perf_counter()
        for chunk in self.stream("/completions", body):
            if chunk.get("choices"):
                timing.chunks.append(time.perf_counter())
            timing.usage = chunk.get("usage") or timing.usage
        if not timing.chunks:
            raise ValueError(f"{self._base}/completions did not stream any tokens")
        return timing

    def _list_models(self) -> list[str]:
        """The served names, with those first that can generate."""
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            if cards := self._json("GET", "/models")["data"]:
                cards.sort(key=lambda card: "generate" not in card.get("tasks", ()))
                return [card["id"] for card in cards]
        raise ValueError(f"{self._base}/models lists no model; name one")

    def _json(self, method: str, path: str, body: Any = None) -> Any:
        with self._open(method, path, body) as response:
            try:
                return json.loads(response.read())
            except ValueError:
                raise ValueError(f"{self._base}{path} did not answer in JSON") from None

    @contextlib.contextmanager
    def _open(self, method: str, path: str, body: Any) -> Iterator[httpx2.Response]:
        url = self._base + path
        try:
            with self._client.stream(method, url, json=body) as response:
                if response.is_error:
                    detail = response.read()[:500].decode(errors="replace")
                    raise ValueError(f"{url} answered {response.status_code}: {detail}")
                yield response
        except httpx2.SSEError as error:
            raise ValueError(f"{url} did not stream: {error}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ValueError(f"cannot reach {self._base}: {error}") from None
