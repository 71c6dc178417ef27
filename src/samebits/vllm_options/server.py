"""The arguments of `vllm serve` and `vllm run-batch`, which include the engine's."""

from dataclasses import replace
from typing import Any

from . import other_engines
from .engine import ENGINE
from .table import SWITCH, VALUE, each

_IGNORED = each(
    SWITCH,
    """disable_uvicorn_access_log enable_log_outputs enable_log_deltas log_error_stack
        enable_prompt_tokens_details enable_per_request_metrics enable_server_load_tracking
        enable_request_id_headers enable_tokenizer_info_endpoint enable_offline_docs
        disable_fastapi_docs disable_frontend_multiprocessing enable_ssl_refresh enable_metrics
        trust_request_mm_kwargs enable_flash_late_interaction
        cohere_is_reasoning_model""",
) | each(
    VALUE,
    """uvicorn_log_level max_log_len log_config_file
        api_server_count sse_keep_alive_interval h11_max_incomplete_event_size h11_max_header_count
        max_tokenize_tokens mm_tensor_refs_config cohere_format anthropic_disabled_thinking_effort
        data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
        dp_supervisor_probe_failure_threshold output_tmp_dir max_inflight""",
)
# Options that decide who can reach the server are refused too.
_NEUTRAL = (
    each(
        (False,),
        """return_tokens_as_token_ids exclude_tools_when_tool_choice_none enable_force_include_usage
        allow_credentials headless grpc enable_scale_out""",
    )
    | each(
        ("", {}),
        """reasoning_effort_map tool_strict_level tool_server uds grpc_port ssl_keyfile ssl_certfile
        ssl_ca_certs ssl_ciphers headless_client_handshake_address fingerprint_value""",
    )
    | each(([],), "middleware")
    | each((["*"],), "allowed_methods allowed_headers")
    | {
        "chat_template_content_format": ("auto", "string"),
        "response_role": ("assistant",),
        "fingerprint_mode": ("full",),
        "ssl_cert_reqs": (0,),
    }
)
_ADVICE = {
    "middleware": "put a proxy in front of the server",
    "return_tokens_as_token_ids": "send it in each request",
    "disable_uvicorn_access_log": "--no-enable-log-requests turns the request log off",
}


def _translate(given: dict[str, Any]) -> dict[str, Any]:
    if given.pop("disable_log_requests", False):
        given["enable_log_requests"] = False
    return ENGINE.translate(given)


SERVER = replace(
    ENGINE,
    noun="option",
    ignored={**ENGINE.ignored, **_IGNORED},
    neutral={**ENGINE.neutral, **_NEUTRAL},
    advice={**other_engines.ADVICE, **ENGINE.advice, **_ADVICE},
    translate=_translate,
)

SHORT_FLAGS = {
    "-q": "quantization",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-r": "node_rank",
    "-O": "optimization_level",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-asc": "api_server_count",
}
