"""Sends a span for each request to an OpenTelemetry collector, under the GenAI conventions."""

import os
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from starlette.datastructures import Headers

from ...util import checks
from ...version import VERSION
from ..api.common import Generating
from ..api.table import MODEL_ROUTES
from .report import RequestReport

HTTP_PATH, HTTP_PORT = "/v1/traces", 4318
OPERATIONS = {path: route.operation for route in MODEL_ROUTES for path in route.paths}
# The attribute for each field of the request log.
ATTRIBUTES = {
    "id": "samebits.request.id",
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "fingerprint": "samebits.fingerprint",
    "response_id": "gen_ai.response.id",
    "first_token_seconds": "gen_ai.response.time_to_first_chunk",
}
SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")


class Tracer:
    """Spans leave in batches, on a thread, so a slow collector delays no request."""

    def __init__(self, endpoint: str) -> None:
        service = {"service.name": "samebits", "service.version": VERSION}
        named = Resource.create()  # by OTEL_SERVICE_NAME or OTEL_RESOURCE_ATTRIBUTES, if set
        if not str(named.attributes["service.name"]).startswith("unknown_service"):
            del service["service.name"]
        provider = TracerProvider(resource=named.merge(Resource(service)))
        provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = provider.get_tracer("samebits", VERSION)

    def add_span(self, report: RequestReport, headers: Headers) -> None:
        """Add an ended request to its caller's trace, or to a new one."""
        attributes = {ATTRIBUTES[k]: x for k, x in report.fields().items() if k in ATTRIBUTES}
        name = f"{report.method} {report.route}"
        if operation := OPERATIONS.get(report.route):
            name = f"{operation} {report.model or ''}".rstrip()
            attributes |= {"gen_ai.operation.name": operation, "gen_ai.provider.name": "samebits"}
        if report.api:
            attributes["gen_ai.response.model"] = report.api.model_name
        if isinstance(report.api, Generating):
            attributes |= _of_generation(report.api)
            attributes["gen_ai.response.finish_reasons"] = report.finish_reasons
        parent = propagate.extract(headers)
        span = self._tracer.start_span(
            name, parent, SpanKind.SERVER, attributes, start_time=report.started_ns
        )
        if report.status >= 400:
            span.set_attribute("error.type", str(report.status))
        if report.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end()


def _of_generation(api: Generating) -> dict[str, Any]:
    request = api.requests[0]
    given = {name: getattr(request.params, name) for name in SAMPLING}
    given |= {
        "seed": request.seed,
        "choice.count": request.choices,
        "stream": bool(api.body.stream),
    }
    # An attribute's integers have 64 bits, with a sign.
    return {f"gen_ai.request.{k}": x for k, x in given.items() if x is not None and x < 2**63}


def _exporter(endpoint: str) -> SpanExporter:
    """An exporter over gRPC, as in vLLM, unless the address or the environment asks for HTTP."""
    url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
    if url.scheme not in ("http", "https", "grpc") or not url.hostname:
        checks.refuse("otlp_traces_endpoint", "an address such as http://localhost:4317", endpoint)
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, variables)), "grpc")
    path = url.path.rstrip("/")
    if url.scheme != "grpc" and (path or url.port == HTTP_PORT or protocol != "grpc"):
        return over_http.OTLPSpanExporter(url._replace(path=path or HTTP_PATH).geturl())
    return over_grpc.OTLPSpanExporter(url.netloc, insecure=url.scheme != "https")
