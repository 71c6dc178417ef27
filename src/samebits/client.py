"""A client with which a trainer updates a samebits server, from any machine."""

import os
from collections.abc import Mapping
from typing import Any

import httpx2

from .engine.updates import Running
from .util import checks
from .weights.lora import Factors, tensors_from
from .weights.transfer import encode_tensors

KEY_VARIABLES = ("SAMEBITS_ADMIN_API_KEY", "SAMEBITS_API_KEY", "VLLM_API_KEY")


class UpdateClient:
    """A connection to `samebits serve --enable-updates`. Any thread may use it."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        """`model` chooses one of a server's several models."""
        if not url.startswith(("http://", "https://")):
            checks.refuse("url", "an http or https address", url)
        api_key = api_key or next(filter(None, map(os.environ.get, KEY_VARIABLES)), None)
        self._client = httpx2.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            params={"model": model} if model else {},
            timeout=httpx2.Timeout(None, connect=30),  # an update may wait for long answers
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def update_weights(self, weights: Any, running: Running = "wait") -> str:
        """Send some or all tensors, as a dict or as pairs. Returns the new fingerprint."""
        return self._send("/update_weights_from_tensors", weights, running=running)

    def load_adapter(self, name: str, factors: Mapping[str, Factors]) -> str:
        """Send an adapter: (A, B, scale) for each module. Returns the fingerprint under it."""
        path = "/v1/load_lora_adapter_from_tensors"
        return self._send(path, tensors_from(factors), lora_name=name)

    def request(self, method: str, path: str, **options: Any) -> Any:
        """The JSON of any other route. `options` are httpx's, such as `json`."""
        try:
            response = self._client.request(method, path, **options)
        except httpx2.HTTPError as error:
            raise ConnectionError(f"cannot reach {self._client.base_url}: {error!r}") from None
        if not response.is_success:
            raise ValueError(f"{path} answered {response.status_code}: {response.text[:500]}")
        return response.json()

    def _send(self, path: str, tensors: Any, **query: str) -> str:
        content = map(bytes, encode_tensors(tensors))
        headers = {"Content-Type": "application/octet-stream"}
        return self.request("POST", path, params=query, content=content, headers=headers)[
            "fingerprint"
        ]
