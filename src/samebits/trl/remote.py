"""Samples a trainer's rollouts on a samebits server, and keeps that server's weights current."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import Any

from ..client import UpdateClient
from ..intake.checked import ModelInfo
from ..intake.source import describe_params
from ..llm import LLM
from ..params import SamplingParams
from ..torch import Policy
from ..torch.modules import adapter_of, tensors_of
from .recording import Sample, is_truncated

ADAPTER = "samebits-trainer"
CONNECTIONS = 256
# The parts of a fingerprint that decide a logprob, each with the flag that sets it. The others
# differ between two saves of one model.
SHARED_PARTS = {
    "weights": "--dtype",
    "quantization": "--quantization",
    "kv_cache_dtype": "--kv-cache-dtype",
    "logprobs_mode": "--logprobs-mode",
    "num_loops": "--num-loops",
    "initial_state": "--initial-state",
    "device": "--device",
    "numerics": "release",
}


class RemoteSampler:
    def __init__(self, args: Any, api_key: str | None) -> None:
        host = "127.0.0.1" if args.vllm_server_host == "0.0.0.0" else args.vllm_server_host
        url = args.vllm_server_base_url or f"http://{host}:{args.vllm_server_port}"
        self._client = UpdateClient(url, api_key)
        self._settings = self._client.request("GET", "/server_info")["vllm_config"]["model_config"]
        self._sent: dict[str, bytes] = {}  # a digest of each tensor that the server has
        self._base = ""  # the server's fingerprint after the last update
        self._synced = self._fingerprint = ""  # the trainer's, and the server's with any adapter
        self._model: str | None = None

    def sync(self, llm: LLM, policy: Policy) -> None:
        """Send what the server lacks, which is everything if somebody else has updated it."""
        if self._client.request("GET", "/server_info")["fingerprint"] != self._base:
            self._sent, self._synced = {}, ""
        if self._synced == llm.fingerprint:
            return
        tensors = tensors_of(policy.model, llm.engine.parts.weights.ledger)
        dtype = llm.engine.config.dtype
        changed = [name for name in tensors if policy.digests[name] != self._sent.get(name)]
        if changed:
            self._base = self._client.update_weights({name: tensors[name] for name in changed})
            self._require_same_logprobs(llm.engine.info, dtype)
            self._sent = dict(policy.digests)
        self._fingerprint, self._model = self._base, None
        if adapter := adapter_of(policy.model):
            self._fingerprint, self._model = self._client.load_adapter(ADAPTER, adapter), ADAPTER
        self._synced = llm.fingerprint

    def sample(self, prompts: list[list[int]], params: list[SamplingParams]) -> list[Sample]:
        if any(map(is_truncated, params)) and not self._settings["return_sampling_mask"]:
            raise ValueError(
                "under top-k, top-p or a constraint, the server needs --return-sampling-mask"
            )
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            return list(pool.map(self._sample, prompts, params))

    def _sample(self, prompt: list[int], params: SamplingParams) -> Sample:
        # Every field is given, or else the server would add its model's defaults.
        given = {x.name: getattr(params, x.name) for x in fields(params) if x.name != "output_kind"}
        given |= describe_params(params) | {"top_k": params.top_k or 0}
        body = {"model": self._model, "token_ids": prompt, "sampling_params": given}
        body["system_fingerprint"] = self._fingerprint
        [choice] = self._client.request("POST", "/inference/v1/generate", json=body)["choices"]
        if choice["finish_reason"] == "abort":
            raise RuntimeError("somebody else has paused the server, which aborted a rollout")
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        return Sample(params, prompt, choice["token_ids"], logprobs, choice["sampling_mask"])

    def _require_same_logprobs(self, info: ModelInfo, dtype: str) -> None:
        ours = info.fingerprint_parts
        theirs = self._client.request("GET", "/server_info")["fingerprint_parts"]
        for part, flag in SHARED_PARTS.items():
            if ours.get(part) != theirs.get(part):
                own = dtype if part == "weights" else ours.get(part)
                raise ValueError(
                    f"the server's logprobs would not be the trainer's, since its {flag} differs; "
                    f"the trainer has {own}"
                )
