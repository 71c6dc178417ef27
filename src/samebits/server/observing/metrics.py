"""The server's own metrics, and the page that joins them with its engines'."""

from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest

from ...worker.metrics import SECONDS
from .report import ABORTED, RequestReport


class HttpMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "samebits:http_requests",
            "HTTP requests that have ended",
            ["route", "status", "model_name"],
            registry=registry,
        )
        self._aborts = Counter(
            "samebits:aborted_requests", "Requests whose client left first", registry=registry
        )
        self._seconds = Histogram(
            "samebits:http_request_seconds",
            "From a request's first byte to its response's last",
            ["route"],
            buckets=SECONDS,
            registry=registry,
        )

    def count(self, report: RequestReport) -> None:
        self._requests.labels(report.route, report.status, report.model or "").inc()
        self._seconds.labels(report.route).observe(report.seconds)
        self._aborts.inc(report.status == ABORTED)

    def render(self, others: Iterable[Metric]) -> bytes:
        """The page for Prometheus, on which each metric may stand only once."""
        merged: dict[str, Metric] = {}
        for family in (*others, *self._registry.collect()):
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
        return generate_latest(_Collected(list(merged.values())))


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families
