"""What the server counts, and what it logs."""

import pytest
from support.driving import random_tokens
from support.serving import small_ouro_server


@pytest.fixture(scope="module")
def server():
    with small_ouro_server() as started:
        yield started


def test_metrics_count_what_happened(server):
    expected = {
        "prompt_tokens_total": 18,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "prefix_cache_queries_total": 18,
        "prefix_cache_hits_total": 8,
        "gpu_prefix_cache_hits_total": 8,
        "spec_decode_num_drafts_total": 0,
        "inter_token_latency_seconds_count": 8,
        "request_prompt_tokens_sum": 18,
        "request_generation_tokens_sum": 10,
    }
    for name in ("time_to_first_token", "e2e_request_latency", "request_time_per_output_token"):
        expected[f"{name}_seconds_count"] = 2
    for phase in ("queue", "prefill", "decode"):
        expected[f"request_{phase}_time_seconds_count"] = 2
    before = {name: server.metric(name) for name in expected}
    for _ in range(2):
        server.complete(random_tokens(9, seed=77), max_tokens=5, ignore_eos=True)
    assert {name: server.metric(name) - before[name] for name in expected} == expected
    shown = 'vllm:cache_config_info{block_size="4",model_name="m",num_gpu_blocks="48"} 1.0'
    assert shown in server.fetch("/metrics")[2]


def test_prompts_are_not_logged(server):
    server.complete("a secret", max_tokens=1)
    server.fetch("/v1/completions", {"prompt": "a secret", "n": 0})
    assert "secret" not in server.log and "Traceback" not in server.log
