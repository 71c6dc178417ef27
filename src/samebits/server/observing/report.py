"""The facts about one HTTP request. None of them is a prompt, an answer or an error's text."""

import time
from dataclasses import dataclass, field
from typing import Any

from ...worker.messages import Delta
from ..api.common import Api, Generating

ABORTED = 499  # the status that proxies log for a client that has left


@dataclass(kw_only=True)
class RequestReport:
    id: str
    method: str
    route: str = ""  # the route's pattern, since a path may hold anything
    status: int = 0  # for a stream that ends in an error, that error's status
    model: str | None = None  # only a name that the server has
    api: Api | None = None  # set once the request has passed its checks
    started_ns: int = field(default_factory=time.time_ns)
    seconds: float = 0.0
    first_token_seconds: float | None = None
    completion_tokens: int = 0
    finish_reasons: list[str] = field(default_factory=list)
    _arrived: float = field(default_factory=time.monotonic)
    _cached: dict[int, int] = field(default_factory=dict)  # tokens, by prompt

    def take(self, delta: Delta) -> None:
        if delta.token_ids and self.first_token_seconds is None:
            self.first_token_seconds = self._elapsed()
        self.completion_tokens += len(delta.token_ids)
        self._cached.setdefault(delta.prompt, delta.cached_tokens)
        if delta.finish_reason:
            self.finish_reasons.append(delta.finish_reason)

    def end(self, is_sent: bool) -> None:
        """Stop the clock. A client that closes a stream after its last token has not aborted."""
        self.seconds = self._elapsed()
        choices = sum(x.choices for x in self.api.requests) if self.api else None
        is_whole = len(self.finish_reasons) == choices
        if not (is_sent or self.status >= 400 or (self.status and is_whole)):
            self.status = ABORTED

    def fields(self) -> dict[str, Any]:
        """The facts that this request has, under their names in the log."""
        fields: dict[str, Any] = {"id": self.id, "method": self.method, "route": self.route}
        fields |= {"status": self.status, "model": self.model}
        if api := self.api:
            fields["prompt_tokens"] = sum(len(request.tokens) for request in api.requests)
            fields["cached_tokens"] = sum(self._cached.values())
            if isinstance(api, Generating):
                seeds = [request.seed for request in api.requests]
                fields["completion_tokens"] = self.completion_tokens
                fields["finish_reason"] = ",".join(sorted(set(self.finish_reasons))) or None
                fields["seed"] = seeds if len(set(seeds)) > 1 else seeds[0]
                fields["noise_key"] = api.requests[0].params.noise_key
            fields |= {"fingerprint": api.fingerprint, "response_id": api.id}
        fields |= {"first_token_seconds": self.first_token_seconds, "seconds": self.seconds}
        return {name: value for name, value in fields.items() if value is not None}

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._arrived, 4)
