"""Prometheus metrics under vLLM's names, and a line in the log every ten seconds."""

import logging
import time
from collections import Counter as Tally
from collections import abc
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..config import EngineConfig
from ..engine.request import ResumeState
from ..intake.checked import Checked
from .messages import Delta, Report

log = logging.getLogger(__name__)

GAUGES = {
    "num_requests_running": "Sequences that are running",
    "num_requests_waiting": "Sequences that are waiting",
    "kv_cache_usage_perc": "Share of the cache in use, from 0 to 1",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens",
    "generation_tokens": "Generated tokens",
    "num_preemptions": "Preemptions",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache",
    "spec_decode_num_drafts": "Drafts",
    "spec_decode_num_draft_tokens": "Drafted tokens",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were kept",
}
# vLLM has no names for these, so they go under samebits: and not vllm:.
OWN_GAUGES = {
    "swap_bytes": "Size of the snapshots that are waiting for admission",
    "disk_cache_bytes": "Size of the entries in kv_cache_dir",
}
OWN_COUNTERS = {
    "computed_tokens": "Positions that went through the model, drafts and recomputed ones included",
    "disk_cache_hits": "Prompt tokens that were read from kv_cache_dir",
    "encoded_tiles": "Tiles that went through the image encoder",
    "resumed_requests": "Prompts that were taken over with tokens from another engine",
    "snapshot_tokens": "Positions that arrived in snapshots",
    "snapshot_bytes": "Bytes that arrived in snapshots",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token",
    "inter_token_latency_seconds": "Between a choice's outputs",
    "request_time_per_output_token_seconds": "A choice's mean time for each later token",
    "e2e_request_latency_seconds": "From arrival to the last token",
    "request_queue_time_seconds": "From arrival to the first step",
    "request_prefill_time_seconds": "From the first step to the first token",
    "request_decode_time_seconds": "From the first token to the last",
    "request_prompt_tokens": "Tokens in a prompt",
    "request_generation_tokens": "Tokens in a choice",
}
# Older gateways and routers read these.
OLD_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
}
SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
LOG_EVERY = 10.0


@dataclass(kw_only=True)
class _Timings:
    arrived: float
    prompt_lengths: list[int]
    earlier: list[int]  # each choice's tokens from other engines
    started: dict[int, float] = field(default_factory=dict)
    # For each choice: its first time, its latest time and its tokens.
    choices: dict[tuple[int, int], tuple[float, float, int]] = field(default_factory=dict)


class Metrics:
    def __init__(self, model_name: str, config: EngineConfig) -> None:
        self.registry = registry = CollectorRegistry()
        self._name, self._caching = model_name, config.enable_prefix_caching
        options = {"labelnames": ["model_name"], "registry": registry}

        def make(
            kind: type, table: dict[str, str], prefix: str = "vllm", **extra: Any
        ) -> dict[str, list[Any]]:
            return {
                name: [
                    kind(f"{prefix}:{alias}", text, **options, **extra).labels(model_name)
                    for alias in filter(None, (name, OLD_NAMES.get(name)))
                ]
                for name, text in table.items()
            }

        self._series = make(Gauge, GAUGES) | make(Counter, COUNTERS)
        self._series |= make(Gauge, OWN_GAUGES, "samebits")
        self._series |= make(Counter, OWN_COUNTERS, "samebits")
        for name, text in HISTOGRAMS.items():
            self._series |= make(
                Histogram, {name: text}, buckets=SECONDS if name.endswith("seconds") else TOKENS
            )
        labels = ["model_name", "finished_reason"]
        self._success = Counter(
            "vllm:request_success", "Finished choices", labels, registry=registry
        )
        for reason in ("stop", "length"):
            self._success.labels(model_name, reason)
        cache = {"block_size": config.block_size, "num_gpu_blocks": config.num_blocks}
        self.describe("vllm:cache_config_info", "The cache's size", **cache)
        self._jobs: dict[str, _Timings] = {}
        self._disk_hits = 0
        self._recent: Tally[str] = Tally()
        self._logged = time.monotonic()

    def describe(self, name: str, text: str, **facts: object) -> None:
        labels = {"model_name": self._name} | facts
        Gauge(name, text, list(labels), registry=self.registry).labels(**labels).set(1)

    def track(
        self, job: str, arrived: float, requests: abc.Sequence[Checked], resume: ResumeState
    ) -> None:
        earlier = [len(pairs) for pairs in resume.history]
        lengths = [len(request.tokens) for request in requests]
        self._jobs[job] = _Timings(arrived=arrived, prompt_lengths=lengths, earlier=earlier)
        if any(earlier):
            self._count(resumed_requests=1)
        if snapshot := resume.snapshot:
            self._count(snapshot_tokens=len(snapshot.tokens), snapshot_bytes=snapshot.bytes)

    def forget(self, job: str) -> None:
        self._jobs.pop(job, None)

    def record(self, report: Report) -> None:
        now = time.monotonic()
        levels = {
            "num_requests_running": report.stats.running,
            "num_requests_waiting": report.stats.waiting,
            "kv_cache_usage_perc": report.stats.cache_usage,
            "swap_bytes": report.stats.swap_bytes,
            "disk_cache_bytes": report.stats.disk_bytes,
        }
        for name, value in levels.items():
            for series in self._series[name]:
                series.set(value)
        disk_hits = report.stats.disk_hits - self._disk_hits
        self._disk_hits = report.stats.disk_hits
        self._count(
            generation_tokens=sum(len(delta.token_ids) for delta in report.deltas),
            computed_tokens=report.computed,
            disk_cache_hits=disk_hits,
            encoded_tiles=report.encoded_tiles,
            num_preemptions=report.preemptions,
            spec_decode_num_drafts=report.drafting_sequences,
            spec_decode_num_draft_tokens=report.drafted,
            spec_decode_num_accepted_tokens=report.accepted,
        )
        for name, prompt in report.started:
            if job := self._jobs.get(name):
                job.started[prompt] = max(now - report.seconds, job.arrived)
                if not any(job.earlier):
                    self._observe(request_queue_time_seconds=job.started[prompt] - job.arrived)
        for delta in report.deltas:
            if delta.error:
                self._success.labels(self._name, "error").inc()
            elif job := self._jobs.get(delta.job):
                self._record_delta(job, delta, now)
        if now - self._logged >= LOG_EVERY:
            self._log(report, now)

    def _record_delta(self, job: _Timings, delta: Delta, now: float) -> None:
        first, latest, tokens = job.choices.get((delta.prompt, delta.choice), (now, now, 0))
        tokens += len(delta.token_ids)
        job.choices[delta.prompt, delta.choice] = first, now, tokens
        if tokens > len(delta.token_ids):
            self._observe(inter_token_latency_seconds=now - latest)
        elif delta.first and delta.choice == 0 and delta.prompt in job.started:
            length = job.prompt_lengths[delta.prompt]
            self._count(
                prompt_tokens=length,
                prefix_cache_queries=length if self._caching else 0,
                prefix_cache_hits=delta.cached_tokens,
            )
            self._observe(
                time_to_first_token_seconds=now - job.arrived,
                request_prefill_time_seconds=now - job.started[delta.prompt],
                request_prompt_tokens=length,
            )
        if delta.finish_reason:
            self._success.labels(self._name, delta.finish_reason).inc()
            self._observe(
                e2e_request_latency_seconds=now - job.arrived,
                request_decode_time_seconds=now - first,
                request_time_per_output_token_seconds=(now - first) / max(tokens - 1, 1),
                request_generation_tokens=tokens
                + (job.earlier[delta.choice] if job.earlier else 0),
            )

    def _count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._recent[name] += amount
            for series in self._series[name] if amount else ():
                series.inc(amount)

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._series[name][0].observe(value)

    def _log(self, report: Report, now: float) -> None:
        recent, seconds, stats = self._recent, now - self._logged, report.stats
        # A prompt is counted at its first token, so a long prefill shows only in the computed
        # tokens.
        read, written = (recent[f"{kind}_tokens"] / seconds for kind in ("computed", "generation"))
        line = (
            f"{read:.1f} computed and {written:.1f} generated tokens/s; {stats.running} running, "
            f"{stats.waiting} waiting; cache {stats.cache_usage:.1%} used"
        )
        if drafted := recent["spec_decode_num_draft_tokens"]:
            line += (
                f"; {recent['spec_decode_num_accepted_tokens'] / drafted:.0%} of drafts accepted"
            )
        if recent.total():
            log.info(line, extra={"fields": {"model": self._name}})
        self._recent, self._logged = Tally(), now
